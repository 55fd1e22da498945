"""Training on a GPU."""

import csv
from contextlib import nullcontext
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cgan_data.loading.dataset import load_dataset
from cgan_export import export
from cgan_serve import Sampler
from cgan_train import train
from cgan_train.config.budget import NOMINAL_RATES
from cgan_train.config.loader import get_requested_condition, read_preset, resolve_config
from cgan_train.engine import batches, trainer
from cgan_train.engine.batches import RealBatches
from cgan_train.engine.step import Gan, _should_use_bf16
from cgan_train.storage import run_directory
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.pairs import PRESETS, SMALL_SETTINGS, make_box_dataset

requires_gpu = pytest.mark.gpu_training
REGULARIZER_SETTINGS = {"r1": 1, "lecam": 1, "augment": "color,translation,cutout", "dropout": 0.1, "d_steps": 2}
CLASS_PRESETS = ["default", "photo", "cgan", "fcgan", "tacgan", "adcgan", "reacgan", "sngan", "biggan"]
for_every_method = pytest.mark.parametrize(
    ("preset", "overrides"),
    [(name, {}) for name in (*CLASS_PRESETS, *PRESETS.values())]
    + [("photo", {"flip": True, "augment": "color,translation", "conditioning": "projection"})]
    + [("plain", REGULARIZER_SETTINGS | {"loss": "wasserstein"})],
)


def test_device_resident_dataset_gives_same_weights(tmp_path, monkeypatch):
    images, conditions = make_box_dataset(30)
    options = {"preset": "spade", "steps": 5, "seed": 0, "settings": SMALL_SETTINGS, "progress": False}
    streamed = train((images, conditions["mask"]), tmp_path / "a", **options)
    monkeypatch.setattr(batches, "_get_device_capacity", lambda _: 2**30)
    resident = train((images, conditions["mask"]), tmp_path / "b", **options)
    assert Checkpoint.load(streamed).compute_weights_hash() == Checkpoint.load(resident).compute_weights_hash()


@requires_gpu
def test_auto_device_uses_gpu_for_full_budget_and_learns_classes(color_directory, tmp_path, capsys):
    """Compiling takes many times longer than this budget."""
    checkpoint = train(color_directory, tmp_path / "run", minutes=0.05, seed=0, settings={"width": 16})
    assert "; cuda:0" in capsys.readouterr().err and Checkpoint.load(checkpoint).run["step"] > 100
    blue, red = Sampler(export(checkpoint).path).sample(["blue", "red"]).mean(axis=(1, 2))
    assert blue[2] > blue[0] + 50 and red[0] > red[2] + 50


def test_warm_up_steps_do_not_count_against_the_budget(color_directory, tmp_path, monkeypatch):
    """The clock advances 60 s in each of the four steps that compile and capture, and 1 s in every later step."""
    step_seconds, now = chain([60] * 4, repeat(1)), SimpleNamespace(seconds=0)
    run_step = Gan.step

    def run_timed_step(gan, *arguments):
        now.seconds += next(step_seconds)
        return run_step(gan, *arguments)

    monkeypatch.setattr(torch, "compile", lambda network, **_: network)
    monkeypatch.setattr(Gan, "step", run_timed_step)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    settings = SMALL_SETTINGS | {"compile": "default"}
    run = Checkpoint.load(
        train(color_directory, tmp_path / "run", minutes=0.5, seed=0, settings=settings, progress=False)
    ).run
    assert (run["step"], run["seconds"]) == (34, 30)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_bf16_is_automatic_only_on_gpus_that_have_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    gpu = torch.device("cuda")
    assert [_should_use_bf16(precision, gpu) for precision in ("auto", "fastest", "fp32")] == [
        expected,
        expected,
        False,
    ]


class OperatorRecorder(TorchDispatchMode):
    """Emulates a CUDA graph on a CPU: replays the same operators on the same memory, without the Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags} or (
            operator is torch.ops.aten.index.Tensor
        ), f"{operator} would wait for the device"
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor would be copied from the host"
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, result in self.calls:
            if not operator.is_view:
                for static_tensor, new_tensor in zip(
                    *map(tree_leaves, (result, operator(*arguments, **options))), strict=True
                ):
                    if isinstance(static_tensor, torch.Tensor) and static_tensor is not new_tensor:
                        static_tensor.copy_(new_tensor)


@for_every_method
def test_step_depends_only_on_its_tensors(preset, overrides):
    images, conditions = make_box_dataset(8)
    condition_name = next((condition_name for condition_name in conditions if PRESETS[condition_name] == preset), None)
    table = read_preset(preset, {"width": 8, "d_width": 8, "decay": 1, "precision": "fp32"} | overrides)
    data = load_dataset(
        (images, conditions[condition_name] if condition_name else np.arange(8) % 3),
        condition=get_requested_condition(table),
    )
    config = resolve_config(table, data.shape)

    def compute_losses(replayed):
        torch.manual_seed(0)
        gan = Gan(config, config.build_architecture(data.shape, len(data.classes), data.condition))
        gan.fit_to_dataset(data)
        real_batches, recorder, losses = RealBatches(data, 4, 0, torch.device("cpu")), OperatorRecorder(), []
        batch, lr_factor = next(real_batches), torch.ones(())
        for step in range(5):
            for static_tensor, tensor in zip(
                (*batch, lr_factor), (*next(real_batches), torch.tensor(1 - step / 5)), strict=True
            ):
                static_tensor.copy_(tensor)
            if replayed and step > 1:
                recorder.replay()
            else:
                with recorder if replayed and step else nullcontext():
                    result = gan._update(repeat(batch), lr_factor)
            losses += result.tolist()
        return losses

    assert compute_losses(replayed=True) == pytest.approx(compute_losses(replayed=False), rel=1e-4, abs=1e-5)


@requires_gpu
@for_every_method
@pytest.mark.parametrize("compile_mode", ["graph", "auto"])
def test_cuda_graph_step_matches_eager_step(tmp_path, monkeypatch, preset, overrides, compile_mode):
    monkeypatch.setattr("torch._inductor.config.fallback_random", True)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(run_directory, "_LOG_INTERVAL_STEPS", 1)
    images, conditions = make_box_dataset(64)
    data = (
        images,
        next(
            (conditions[condition_name] for condition_name in conditions if PRESETS[condition_name] == preset),
            np.arange(64) % 3,
        ),
    )

    def compute_losses(mode):
        settings = {"width": 8, "d_width": 8, "batch_size": 8, "decay": 1, "precision": "fp32", "compile": mode}
        train(data, tmp_path / mode, preset=preset, steps=8, seed=0, device="cuda", settings=settings | overrides)
        with (tmp_path / mode / "losses.csv").open() as file:
            return [float(row[name]) for row in csv.DictReader(file) for name in ("d_loss", "g_loss")]

    replayed = compute_losses(compile_mode)
    assert len(replayed) == 16 and replayed == pytest.approx(compute_losses("off"), rel=0.01, abs=0.002)


def test_gpu_run_has_wider_networks_and_keeps_them_on_cpu(color_directory, tmp_path, monkeypatch):
    options = {"minutes": 0.005, "seed": 0, "settings": {"steps_a_channel": 1}, "progress": False}
    cpu_checkpoint = Checkpoint.load(train(color_directory, tmp_path / "cpu", **options))
    with monkeypatch.context() as patch:
        patch.setitem(NOMINAL_RATES, "cpu", NOMINAL_RATES["cuda"])
        gpu_checkpoint = Checkpoint.load(train(color_directory, tmp_path / "gpu", **options))
    assert gpu_checkpoint.architecture.widths > cpu_checkpoint.architecture.widths
    assert (
        Checkpoint.load(train(color_directory, tmp_path / "gpu", **options)).compute_weights_hash()
        == gpu_checkpoint.compute_weights_hash()
    )


@requires_gpu
def test_run_resumes_on_another_device(color_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    steps = []

    def interrupt_run(checkpoint):
        steps.append(checkpoint.run["step"])
        if len(steps) < 4:
            raise InterruptedError

    for device in ("cuda", "cpu", "cuda", "cuda"):
        with pytest.raises(InterruptedError) if len(steps) < 3 else nullcontext():
            train(
                color_directory,
                tmp_path / "run",
                steps=80,
                seed=0,
                device=device,
                settings={"compile": "graph"},
                on_save=interrupt_run,
            )
    assert steps == sorted(set(steps)) and steps[-1] == 80
