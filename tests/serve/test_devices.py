"""The CUDA executor and reduced precision. On a CPU, only the provider and the graph capture differ."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

from cgan_base.errors import CganError, InputError
from cgan_export import export
from cgan_serve import Sampler, generate
from cgan_serve import sampler as sampler_module
from cgan_serve.model_file import noise
from cgan_serve.model_file.container import ModelFile
from cgan_serve.request import ImageRequest
from cgan_serve.runtime.cuda import onnx_worker
from cgan_serve.runtime.cuda.executor import CudaExecutor
from cgan_serve.runtime.session import get_cuda_unavailable_reason, open_session
from cgan_train.storage.checkpoint import Checkpoint
from tests.support import foreign
from tests.support.networks import (
    ResNet,
    calibrate_batch_norm,
    compute_psnr,
    get_max_pixel_difference,
    replace_metadata,
    run_to_pixels,
)
from tests.support.serving import parse_npy_response

DATATYPES = {"float32": "FP32", "int64": "INT64", "uint8": "UINT8"}
GPU = pytest.mark.gpu
EVERY_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
NO_GPU = pytest.mark.skipif(not get_cuda_unavailable_reason(), reason="there is a GPU")


@pytest.fixture(scope="module")
def cuda_fp32_path(generator, tmp_path_factory):
    """The cuda target's graph, at a precision that both devices run."""
    path = tmp_path_factory.mktemp("cuda") / "m.onnx"
    return export(generator, path, z_dim=8, classes=["cat", "dog", "0"], target="cuda", precision="fp32").path


@pytest.fixture(scope="module")
def fp16_report(generator, tmp_path_factory):
    return export(generator, tmp_path_factory.mktemp("fp16") / "m.onnx", z_dim=8, classes=3, target="cuda")


@pytest.fixture
def limit_batch_size(monkeypatch):
    """A GPU worker runs each of its batch sizes when it opens, and the max_weight take most of that time."""
    monkeypatch.setattr(onnx_worker, "_MAX_BATCH_SIZE", 64)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=GPU)])
def gpu_sampler(request, cuda_fp32_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler_module, "CpuExecutor", lambda model, threads: CudaExecutor(model, threads, "cpu"))
        sampler = Sampler(cuda_fp32_path, request.param, threads=3)
    assert isinstance(sampler.executor, CudaExecutor) and sampler.executor.note is None
    return sampler


def test_graphs_match_cpu_for_varying_inputs_and_batch_sizes(gpu_sampler, sampler):
    sizes = onnx_worker.get_batch_sizes(gpu_sampler.metadata)
    assert sizes == [1, 8, 64, 512, 1024]
    for seed, count in enumerate([1, 1, 8, 3, 8, 65, 2, 0, 1024, 2100, 9]):
        labels = np.random.default_rng(seed).integers(3, size=count)
        images = gpu_sampler.sample(labels, seed=seed)
        assert images.shape == (count, 16, 16, 3)
        assert not count or get_max_pixel_difference(images, sampler.sample(labels, seed=seed)) <= 1


def test_concurrent_requests_get_their_own_images(gpu_sampler, sampler):
    def compute_difference(seed):
        labels = np.arange(seed, 2 * seed + 1) % 3
        return get_max_pixel_difference(gpu_sampler.sample(labels, seed=seed), sampler.sample(labels, seed=seed))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(compute_difference, range(60))) <= 1
    assert get_max_pixel_difference(next(gpu_sampler.batches(70, seed=1))[0], next(sampler.batches(70, seed=1))[0]) <= 1


@pytest.mark.parametrize("label", [-1, 3])
def test_invalid_label_is_rejected_before_the_device(gpu_sampler, label):
    with pytest.raises(InputError, match="out of range"):
        gpu_sampler.sample([0, label])


def test_torch_result_stays_on_device_and_survives_next_call(gpu_sampler):
    first, _ = (gpu_sampler.sample([0, 1, 2], seed=seed, to="torch") for seed in (1, 2))
    assert first.device.type == gpu_sampler.device and first.dtype == torch.uint8
    assert np.array_equal(first.cpu().numpy(), gpu_sampler.sample([0, 1, 2], seed=1))
    tensor = torch.zeros_like(first)
    gpu_sampler.executor.run_job(ImageRequest(np.arange(3), range(3), seed=1), out=tensor)
    assert torch.equal(tensor, first)
    with pytest.raises(InputError, match="Did you mean 'torch'"):
        gpu_sampler.sample(0, to="pytorch")


def test_cuda_target_is_fp16_with_transposed_convolutions_and_no_shape_operators(fp16_report, generator):
    onnx.checker.check_model(fp16_report.path, full_check=True)
    graph = onnx.load(fp16_report.path).graph
    operators = [node.op_type for node in graph.node]
    assert operators.count("ConvTranspose") == 2 and not {"Shape", "BatchNormalization"} & {*operators}
    assert all(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer if tensor.dims[2:] > [2])
    assert fp16_report.metadata.precision == "fp16" and 50 < fp16_report.agreement.psnr < 75
    assert fp16_report.agreement.simulated == bool(get_cuda_unavailable_reason())
    z, labels = noise.generate_normal_noise(0, np.arange(6), 8), np.arange(6) % 3
    images = open_session(fp16_report.path.read_bytes(), "fp16").run(None, {"z": z, "label": labels})[0]
    assert compute_psnr(images, run_to_pixels(generator, z, labels)) > 50


@pytest.mark.parametrize("model_type", ["input", "mask", "vector", "attention", "winograd"])
def test_every_model_type_converts_to_fp16(paired, model_type, tmp_path):
    if model_type in paired:
        report = export(paired[model_type].with_suffix(".pt"), tmp_path / "m.onnx", target="cuda")
    else:
        network = foreign.BigGan([8, 8], 8, 3, shared=4, hierarchical=True, attention=[0], upsampling="bilinear")
        target = "cpu" if model_type == "winograd" else "cuda"
        report = export(
            calibrate_batch_norm(network), tmp_path / "m.onnx", z_dim=8, classes=3, target=target, precision="fp16"
        )
    onnx.checker.check_model(report.path, full_check=True)
    assert 40 < report.agreement.psnr < 90


class GatherResNet(ResNet):
    def forward(self, z, label):
        return super().forward(torch.cat([z[:, torch.tensor([2, 0, 1])], z[:, 3:]], dim=1), label)


@pytest.mark.usefixtures("limit_batch_size")
def test_non_replayable_operator_disables_cuda_graphs(cuda_fp32_path, tmp_path):
    report = export(
        calibrate_batch_norm(GatherResNet(classes=3)), tmp_path / "m.onnx", z_dim=8, classes=3, target="cuda"
    )
    assert "GatherND" in {node.op_type for node in onnx.load(report.path).graph.node}
    workers = [onnx_worker.OnnxWorker(ModelFile.read(path), "cpu") for path in (cuda_fp32_path, report.path)]
    assert [worker.use_graphs for worker in workers] == [True, False]


@GPU
def test_operator_that_replays_wrongly_still_gives_correct_images(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_worker, "_NON_REPLAYABLE_OPERATORS", ())
    network, z, labels = (
        calibrate_batch_norm(GatherResNet(classes=3)),
        noise.generate_normal_noise(0, np.arange(70), 8),
        np.arange(70) % 3,
    )
    sampler = Sampler(export(network, tmp_path / "m.onnx", z_dim=8, classes=3, target="cuda", device="cpu").path)
    assert compute_psnr(sampler.sample(labels, z=z), run_to_pixels(network, z, labels)) > 50


def inject_stale_buffer(monkeypatch, batch_size, only_in_graph):
    """Make the batches of `batch_size` read the z of their first run, as a graph does that captured a wrong address."""
    run = onnx_worker._BoundBatch.run

    def run_with_stale_z(batch, use_graph):
        z = batch.inputs[0]
        if z.shape()[0] == batch_size and (use_graph or not only_in_graph):
            z.update_inplace(batch.__dict__.setdefault("first_z", z.numpy().copy()))
        run(batch, use_graph)

    monkeypatch.setattr(onnx_worker._BoundBatch, "run", run_with_stale_z)


@EVERY_DEVICE
@pytest.mark.usefixtures("limit_batch_size")
@pytest.mark.parametrize("batch_size", [1, 64])
def test_stale_buffer_in_graph_falls_back_to_uncaptured_runs(cuda_fp32_path, sampler, monkeypatch, device, batch_size):
    inject_stale_buffer(monkeypatch, batch_size, only_in_graph=True)
    executor = CudaExecutor(ModelFile.read(cuda_fp32_path), 1, device)
    assert "runs without CUDA graphs" in executor.note
    z, labels = noise.generate_normal_noise(5, np.arange(batch_size), 8), np.arange(batch_size) % 3
    for _ in range(2):  # Once on each worker.
        assert get_max_pixel_difference(executor.run_batch(z, labels), sampler.sample(labels, z=z)) <= 1


@EVERY_DEVICE
@pytest.mark.usefixtures("limit_batch_size")
@pytest.mark.parametrize("has_stored_pixels", [True, False])
def test_wrong_images_raise_error_on_open(cuda_fp32_path, tmp_path, monkeypatch, device, has_stored_pixels):
    (tmp_path / "m.onnx").write_bytes(
        cuda_fp32_path.read_bytes() if has_stored_pixels else replace_metadata(cuda_fp32_path)
    )
    model = ModelFile.read(tmp_path / "m.onnx")
    assert (model.read_entry("cgan.reference", dict) is not None) == has_stored_pixels
    inject_stale_buffer(monkeypatch, 8, only_in_graph=False)
    with pytest.raises(CganError, match=r"wrong images for .*m\.onnx: in a batch of 8, an image differs"):
        CudaExecutor(model, 1, device)


@pytest.mark.parametrize("model_type", ["input", "mask", "vector"])
def test_paired_model_passes_self_check(paired, model_type, monkeypatch):
    monkeypatch.setattr(onnx_worker, "_MAX_BATCH_SIZE", 8)
    assert CudaExecutor(ModelFile.read(paired[model_type]), 1, "cpu").note is None


def test_sampler_is_usable_after_keyboard_interrupt(gpu_sampler, sampler, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Future, "result", raise_interrupt)
        for seed in range(20):
            with pytest.raises(KeyboardInterrupt):
                gpu_sampler.sample([0], seed=seed)
    assert get_max_pixel_difference(gpu_sampler.sample([1, 2], seed=0), sampler.sample([1, 2], seed=0)) <= 1


def test_fp16_overflow_on_one_class_is_rejected(tmp_path):
    network = calibrate_batch_norm(ResNet(classes=3))
    network.blocks[0].norm2.table.weight.data[1] *= 1e5
    network.blocks[1].shortcut.weight.data *= 1e-5
    with pytest.raises(CganError, match=r"At fp16 .* on class '1', below the 40 dB"):
        export(network, tmp_path / "m.onnx", z_dim=8, classes=3, target="cuda")
    assert not list(tmp_path.iterdir())


@NO_GPU
def test_without_gpu_cuda_is_rejected_and_auto_prints_note(
    cuda_fp32_path, fp16_report, model, run_cgan_in_process, tmp_path
):
    with pytest.raises(InputError, match="Device cuda cannot be used"):
        Sampler(model, device="cuda")
    with pytest.raises(InputError, match=r"is fp16.*cgan export CKPT --target cpu"):
        generate(fp16_report.path, tmp_path / "set", n=3)
    result = run_cgan_in_process("sample", cuda_fp32_path)
    assert "tuned for cuda and runs on cpu" in result.err and "on cpu" in result.out
    assert not (tmp_path / "set").exists()


@GPU
def test_every_model_runs_on_gpu_or_suggests_export_command(fp16_report, model, sampler, paired, serve, tmp_path):
    labels, expected = np.arange(90) % 3, sampler.sample(np.arange(90) % 3, seed=1)
    assert (
        Sampler(fp16_report.path).device == "cuda"
        and compute_psnr(Sampler(fp16_report.path).sample(labels, seed=1), expected) > 50
    )
    tuned_for_cpu = Sampler(model, "cuda")
    assert (
        "tuned for cpu" in tuned_for_cpu.note
        and get_max_pixel_difference(tuned_for_cpu.sample(labels, seed=1), expected) <= 1
    )
    generate(fp16_report.path, tmp_path / "set", n=90, seed=1, format="npz")
    assert compute_psnr(np.load(tmp_path / "set/train-00000.npz")["images"], expected) > 50
    body = serve(f"m={fp16_report.path}").get("/v1/models/m/sample", {"n": 90, "seed": 1, "format": "npy"}).content
    assert compute_psnr(np.frombuffer(body[-expected.nbytes :], np.uint8).reshape(expected.shape), expected) > 50
    (tmp_path / "int8.onnx").write_bytes(replace_metadata(model, precision="int8"))
    with pytest.raises(InputError, match="--target cuda"):
        Sampler(tmp_path / "int8.onnx", "cuda")


@GPU
def test_every_preset_matches_pytorch_in_python_and_over_http(preset_model, serve):
    generator = Checkpoint.load(preset_model.with_suffix(".pt")).generator
    sampler = Sampler(preset_model)
    metadata = sampler.metadata
    assert sampler.device == "cuda" and sampler.note is None
    conditions = metadata.input_condition.make_dummy_inputs(300)
    z = noise.generate_normal_noise(3, np.arange(300), metadata.z_dim)
    expected = run_to_pixels(generator, z, conditions)
    default_export = Sampler(
        export(preset_model.with_suffix(".pt"), preset_model.with_suffix(".cpu.onnx")).path, "cuda"
    )
    for count in (1, 300, 7):
        arguments = {"inputs" if metadata.condition else "labels": conditions[:count]}
        assert compute_psnr(sampler.sample(**arguments, seed=3), expected[:count]) > 45
        assert get_max_pixel_difference(default_export.sample(**arguments, seed=3), expected[:count]) <= 1
    tensors = [
        {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": array.shape, "data": array.ravel().tolist()}
        for spec, array in zip(metadata.inputs, (z[:9], conditions[:9]), strict=True)
    ]
    (output,) = serve(f"m={preset_model}").post("/v2/models/m/infer", json={"inputs": tensors}).json()["outputs"]
    assert compute_psnr(np.reshape(output["data"], output["shape"]), expected[:9]) > 45


@GPU
def test_default_export_generates_and_serves_on_the_gpu(model, sampler, serve, cgan, tmp_path):
    expected = sampler.sample(np.arange(90) % 3, seed=1)
    cgan("generate", model, "-o", "set", "-n", 90, "--seed", 1, "--format", "npz", "--device", "cuda")
    assert get_max_pixel_difference(np.load(tmp_path / "set/train-00000.npz")["images"], expected) <= 1
    response = serve(f"m={model}", "--device", "cuda").get("/v1/models/m/sample", {"n": 90, "seed": 1, "format": "npy"})
    assert get_max_pixel_difference(parse_npy_response(response), expected) <= 1


@GPU
def test_ray_on_gpu_matches_single_process(fp16_report, cgan, tmp_path):
    pytest.importorskip("ray")
    cgan(
        "generate",
        fp16_report.path,
        "-o",
        "set",
        "-n",
        90,
        "--part-size",
        30,
        "--seed",
        1,
        "--format",
        "npz",
        "--ray",
        "local",
    )
    images = np.concatenate([np.load(path)["images"] for path in sorted((tmp_path / "set").glob("*.npz"))])
    assert get_max_pixel_difference(images, Sampler(fp16_report.path).sample(np.arange(90) % 3, seed=1)) <= 1


@pytest.fixture(scope="module")
def int8_export(tmp_path_factory):
    torch.manual_seed(0)
    network = calibrate_batch_norm(ResNet(classes=3, widths=(32, 32, 32)))
    return network, export(network, tmp_path_factory.mktemp("int8") / "m.onnx", z_dim=8, classes=3, precision="int8")


def test_int8_is_accurate_on_new_noise_and_cannot_saturate(int8_export):
    network, report = int8_export
    z, labels = noise.generate_normal_noise(9, np.arange(60), 8), np.arange(60) % 3
    psnr = compute_psnr(Sampler(report.path).sample(labels, z=z), run_to_pixels(network, z, labels))
    assert report.rewrites["convolutions computed in int8"] == 6 and 35 < psnr == pytest.approx(
        report.agreement.psnr, abs=4
    )
    weights = [
        t for t in onnx.load(report.path).graph.initializer if t.data_type == onnx.TensorProto.INT8 and t.dims[1:]
    ]
    max_weight = max(np.abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() for tensor in weights)
    assert len(weights) == 6 and 2 * 255 * max_weight < 2**15
    assert b"/tmp" not in report.path.read_bytes()


def test_int8_is_rejected_if_inaccurate_or_inapplicable(generator, tmp_path):
    network = calibrate_batch_norm(ResNet(classes=3, widths=(32, 32)))
    network.head.weight.data *= 30
    for module, target, message in [
        (network, "cpu", "below the 35 dB"),
        (generator, "cpu", "no non-transposed"),
        (generator, "cuda", "for the cpu"),
    ]:
        with pytest.raises(CganError, match=message):
            export(module, tmp_path / "m.onnx", z_dim=8, classes=3, target=target, precision="int8")
