"""Tests libcgan against `Sampler`, in a sanitizer build and in a relocated installation."""

import hashlib
import importlib
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from cgan_export import export
from cgan_serve import Sampler
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.metadata import Noise, TensorSpec
from tests.support.networks import compute_psnr, get_max_pixel_difference, replace_metadata
from tests.support.pairs import make_box_dataset
from tests.support.paths import ROOT

DEMO_MODEL = ROOT / "cgan_serve/models/fashion-mnist.onnx"
RUNTIME_ROOT = os.environ.get("ONNXRUNTIME_ROOT")
WHEEL_RUNTIME = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"), None)
SANITIZER_FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.skipif(not RUNTIME_ROOT and not os.environ.get("CI"), reason="ONNXRUNTIME_ROOT is not set")


def run_command(*command, status=0, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "ONNXRUNTIME_ROOT"}
    environment |= {"ORT_DISABLE_TELEMETRY": "1"} | {name: str(value) for name, value in variables.items()}
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=cwd, env=environment, timeout=500)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def build_project(source, directory, *options):
    run_command("cmake", "-S", source, "-B", directory, *options)
    run_command("cmake", "--build", directory, "--parallel", os.cpu_count())
    return directory


@pytest.fixture(scope="module")
def sanitizer_build(tmp_path_factory):
    """The directory of a sanitizer build, with the headers of ONNXRUNTIME_ROOT and the pip wheel's library.

    A unity build parses the standard headers once, and -g1 is enough for the line numbers in a sanitizer report.
    """
    options = ["-DCGAN_TESTS=ON", "-DCMAKE_BUILD_TYPE=Debug", f"-DCMAKE_CXX_FLAGS={SANITIZER_FLAGS} -Werror"]
    options += ["-DCMAKE_CXX_FLAGS_DEBUG=-g1", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    options.append(f"-DONNXRUNTIME_LIBRARY={WHEEL_RUNTIME}")
    return build_project(
        ROOT / "cpp", tmp_path_factory.mktemp("sanitized"), f"-DONNXRUNTIME_ROOT={RUNTIME_ROOT}", *options
    )


@pytest.fixture(scope="module")
def install_prefix(tmp_path_factory):
    """The prefix of a relocated installation. Its build downloads a local archive that has the official layout."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(directory / "release.tgz", "w:gz", compresslevel=0) as archive:
        archive.add(next(Path(RUNTIME_ROOT).rglob("onnxruntime_c_api.h")).parent, "onnxruntime-linux/include")
        archive.add(WHEEL_RUNTIME, "onnxruntime-linux/lib/libonnxruntime.so")
    digest = hashlib.sha256((directory / "release.tgz").read_bytes()).hexdigest()
    options = [f"-DONNXRUNTIME_URL={(directory / 'release.tgz').as_uri()}", f"-DONNXRUNTIME_SHA256={digest}"]
    build_directory = build_project(ROOT / "cpp", directory / "build", *options)
    run_command("cmake", "--install", build_directory, "--prefix", directory / "prefix")
    shutil.rmtree(build_directory)
    return (directory / "prefix").rename(directory / "moved")


@pytest.fixture
def sample(install_prefix, tmp_path):
    """Run cgan-sample and return its images, or its stderr if the expected exit `status` is not 0."""

    def run_sample(*arguments, program=install_prefix / "bin/cgan-sample", status=0, **variables):
        result = run_command(program, *arguments, "-o", "out.npy", "--force", status=status, cwd=tmp_path, **variables)
        return result.stderr if status else np.load(tmp_path / "out.npy")

    return run_sample


@pytest.mark.parametrize("weight_bytes", [None, 2**22], ids=["worker-threads", "intra-op-threads"])
def test_c_api_under_sanitizers(sanitizer_build, model, tmp_path, weight_bytes):
    """The first file has stored reference pixels, and the second has none."""
    content = model.read_bytes() if weight_bytes is None else replace_metadata(model, weight_bytes=weight_bytes)
    (tmp_path / "m.onnx").write_bytes(content)
    with (tmp_path / "noise.txt").open("w") as file:
        for vector in json.loads((ROOT / "tests/noise_vectors.json").read_text()):
            print(vector["seed"], vector["index"], vector["truncation"] or 0, *vector["z"], file=file)
    run_command(sanitizer_build / "api-test", tmp_path / "m.onnx", tmp_path / "noise.txt")


@pytest.mark.parametrize(("count", "start", "truncation"), [(2, 0, None), (37, 2**62, 0.5), (25_000, 9, np.inf)])
def test_images_match_python(sample, model, sampler, count, start, truncation):
    options = ["--seed", 2**64 - 1, "--start", start, *(["--truncation", truncation] if truncation else [])]
    images = sample(model, "--class", "0", "--label", "0", "-n", count, *options)
    expected = sampler.sample(np.resize([2, 0], count), seed=2**64 - 1, start=start, truncation=truncation)
    assert get_max_pixel_difference(images, expected) <= 1


@pytest.mark.parametrize("condition_type", ["input", "mask", "vector"])
def test_paired_model_matches_python_and_rejects_invalid_inputs(
    sample, sanitizer_build, paired, model, condition_type, tmp_path
):
    conditions, with_sanitizers = make_box_dataset(5, seed=1)[1], {"program": sanitizer_build / "cgan-sample"}
    np.save(tmp_path / "in.npy", conditions[condition_type])
    images = sample(paired[condition_type], "--input", "in.npy", "-n", 70, "--seed", 3, **with_sanitizers)
    expected = Sampler(paired[condition_type]).sample(inputs=conditions[condition_type][np.arange(70) % 5], seed=3)
    assert get_max_pixel_difference(images, expected) <= 1
    assert "takes classes" in sample(model, "--input", "in.npy", status=2)
    assert "has no classes" in sample(paired[condition_type], "--label", 0, status=2)
    invalid_inputs = {
        "input": conditions["mask"],
        "mask": conditions["mask"] // 2,
        "vector": conditions["vector"] * 100,
    }[condition_type]
    np.save(tmp_path / "in.npy", invalid_inputs)
    expected_errors = {
        "input": "uint8 [N, 16, 20, 3]",
        "mask": "not one of this model's mask values",
        "vector": "outside that column's range",
    }
    assert expected_errors[condition_type] in sample(
        paired[condition_type], "--input", "in.npy", status=2, **with_sanitizers
    )


def test_scaled_noise_matches_python_and_rejects_other_truncation(sample, model, tmp_path):
    (tmp_path / "m.onnx").write_bytes(replace_metadata(model, noise=Noise(distribution="scaled", truncation=0.4)))
    expected = Sampler(tmp_path / "m.onnx").sample([0, 1, 2], seed=2)
    assert get_max_pixel_difference(sample("m.onnx", "--seed", 2), expected) <= 1
    assert "export it again" in sample("m.onnx", "--truncation", 0.5, status=2)


@pytest.mark.parametrize("noise", [Noise(distribution="uniform"), Noise(distribution="uniform01", truncation=0.5)])
def test_uniform_noise_matches_python(sample, model, tmp_path, noise):
    (tmp_path / "m.onnx").write_bytes(replace_metadata(model, noise=noise))
    expected = Sampler(tmp_path / "m.onnx").sample([0, 1, 2], seed=2)
    assert get_max_pixel_difference(sample("m.onnx", "--seed", 2), expected) <= 1


@pytest.mark.gpu
@pytest.mark.xdist_group("cpp")
def test_gpu_images_match_python_for_every_preset(sample, preset_model, tmp_path):
    sampler = Sampler(preset_model, "cuda")
    conditions = sampler.metadata.input_condition.make_dummy_inputs(70)
    if sampler.metadata.condition:
        np.save(tmp_path / "in.npy", conditions)
        arguments, expected = ["--input", "in.npy"], sampler.sample(inputs=conditions, seed=3)
    else:
        arguments, expected = [], sampler.sample(conditions, seed=3)
    images = sample(preset_model, *arguments, "-n", 70, "--seed", 3, "--device", "cuda", **get_cuda_library_path())
    assert compute_psnr(images, expected) > 45


def get_cuda_library_path():
    """Return LD_LIBRARY_PATH for the CUDA and cuDNN pip packages, which libcgan does not search by itself."""
    directories = [path for root in importlib.import_module("nvidia").__path__ for path in Path(root).glob("*/lib")]
    return {"LD_LIBRARY_PATH": ":".join([*map(str, directories), os.environ.get("LD_LIBRARY_PATH", "")])}


def test_cuda_model_on_cpu_runs_or_suggests_export_command(sample, model, sampler, tmp_path):
    """The CPU wheel of ONNX Runtime has no CUDA provider."""
    (tmp_path / "m.onnx").write_bytes(replace_metadata(model, target="cuda"))
    assert get_max_pixel_difference(sample("m.onnx", "--seed", 2), sampler.sample([0, 1, 2], seed=2)) <= 1
    assert "CUDA cannot be used" in sample("m.onnx", "--device", "cuda", status=1)
    (tmp_path / "m.onnx").write_bytes(replace_metadata(model, target="cuda", precision="fp16"))
    assert "cgan export CKPT --target cpu" in sample("m.onnx", status=2)


def test_stored_model_runs_on_both_runtime_versions(sample):
    stored_path = ROOT / "tests/stored/v1-resnet.onnx"
    arguments = [stored_path, *(token for name in "abba" for token in ("--class", name)), "--seed", 1]
    other_runtime = Path(RUNTIME_ROOT, "lib/libonnxruntime.so")
    for images in (
        sample(*arguments),
        sample(*arguments, "--runtime", other_runtime, LD_LIBRARY_PATH=other_runtime.parent),
    ):
        assert get_max_pixel_difference(images, np.load(stored_path.with_suffix(".npy"))) <= 1


def test_float_output_with_unicode_classes_and_default_truncation(sample, generator, tmp_path):
    path = tmp_path / "m.onnx"
    export(generator, path, z_dim=8, classes=["é", '"😀', "猫"], output="float32", truncation=0.3)
    images = sample(path, "--class", "猫", "--class", '"😀', "--seed", 5)
    assert np.allclose(images, Sampler(path).sample([2, 1], seed=5), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"noise": {"version": 99, "distribution": "normal", "truncation": None}}, "unknown version or distribution"),
        ({"classes": ()}, "invalid metadata"),
        ({"classes": (1, 2, 3)}, "invalid metadata"),
        ({"classes": ("a", "a", "b")}, "two classes"),
        ({"working_bytes": 0}, "out of range"),
        ({"output": TensorSpec(name="image", dtype="uint8", shape=(2**16,) * 3)}, "too large"),
        ({"output": TensorSpec(name="image", dtype="uint8", shape=(4, 4, 3))}, "failed to run"),
        ({"inputs": (TensorSpec(name="z", dtype="float32", shape=(7,)),)}, "failed to run"),
    ],
)
def test_invalid_metadata_is_rejected(sample, sanitizer_build, model, tmp_path, changes, expected_error):
    (tmp_path / "m.onnx").write_bytes(replace_metadata(model, **changes))
    assert expected_error in sample("m.onnx", program=sanitizer_build / "cgan-sample", status=2)


def test_plain_onnx_is_rejected_and_checksum_matches_at_every_padding_length(sample, model, tmp_path):
    proto = onnx.load(model)
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "foreign.onnx")
    assert "not a cgan model" in sample("foreign.onnx", status=2)
    metadata = ModelFile.read(model).metadata
    for length in range(64):
        (tmp_path / "m.onnx").write_bytes(ModelFile.from_onnx("", b"\xff" * length, metadata).content)
        assert "Cannot load ONNX Runtime" in sample("m.onnx", "--runtime", "./missing.so", status=1)
    assert "failed to run" in sample("m.onnx", status=2)


def test_default_seed_is_random_and_errors_preserve_output_file(install_prefix, sample, tmp_path):
    assert (sample(DEMO_MODEL) != (last_images := sample(DEMO_MODEL))).any()
    for arguments in (
        ["--class", "bag"],
        ["--label", 10],
        ["-n", -1],
        ["--seed", "1x"],
        ["--truncation", 0],
        ["--what"],
    ):
        assert sample(DEMO_MODEL, *arguments, status=2).count("\n") == 1
    assert (
        "--force"
        in run_command(install_prefix / "bin/cgan-sample", DEMO_MODEL, "-o", tmp_path / "out.npy", status=2).stderr
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out.npy"] and (
        np.load(tmp_path / "out.npy") == last_images
    ).all()


def test_documented_programs_build_against_installation(install_prefix, tmp_path):
    blocks = dict(re.findall(r"```(c|cpp|cmake)\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL))
    for language, name in (("c", "main.c"), ("cpp", "main.cpp"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(blocks[language])
    shutil.copy(DEMO_MODEL, tmp_path / "model.onnx")
    build_project(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={install_prefix}")
    (library,) = install_prefix.glob("lib*/libcgan.so")
    flags = run_command("pkg-config", "--cflags", "--libs", "cgan", PKG_CONFIG_PATH=library.parent / "pkgconfig").stdout
    run_command("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "main.c", *flags.split(), "-o", "in-c", cwd=tmp_path)
    run_command("./in-c", cwd=tmp_path, LD_LIBRARY_PATH=library.parent)
    run_command("build/app", cwd=tmp_path)
    for name, labels in (("bag.raw", ["Bag"]), ("images.raw", ["Bag", 3, 3])):
        images = np.fromfile(tmp_path / name, np.uint8).reshape(-1, 28, 28, 1)
        assert get_max_pixel_difference(images, Sampler().sample(labels, seed=7)) <= 1
    symbols = run_command("nm", "-D", "--defined-only", library).stdout.splitlines()
    assert all(" cgan_" in line for line in symbols) and "onnxruntime" not in run_command("ldd", library).stdout
