"""Stopping, resuming, fine-tuning, several processes, and a pipeline run twice."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cgan_base.errors import InputError
from cgan_data.loading.dataset import load_dataset
from cgan_train import train
from cgan_train.engine.batches import RealBatches
from cgan_train.engine.step import Gan
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.networks import read_directory_files
from tests.support.paths import STORED
from tests.support.serving import wait_until
from tests.support.torchrun import run_torchrun

SMALL_SETTINGS = {"width": 8, "d_width": 8, "batch_size": 8}
REGULARIZED_SETTINGS = SMALL_SETTINGS | {
    "spectral_norm": "both",
    "lecam": 0.3,
    "r1": 1,
    "dropout": 0.1,
    "augment": "color",
    "d_steps": 2,
}


def assert_same_run(first, second):
    first, second = Checkpoint.load(first), Checkpoint.load(second)
    assert first.compute_weights_hash() == second.compute_weights_hash() and first.run["step"] == second.run["step"]
    torch.testing.assert_close(first.training["discriminator"], second.training["discriminator"], rtol=0, atol=0)


@contextmanager
def interrupt_training(monkeypatch, stop_progress):
    step = Gan.step

    def run_step_with_signal(self, batches, progress):
        if progress >= stop_progress:
            signal.raise_signal(signal.SIGINT)
        return step(self, batches, progress)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Gan, "step", run_step_with_signal)
        yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("settings", [SMALL_SETTINGS, REGULARIZED_SETTINGS])
def test_sigint_saves_and_resumed_run_matches_uninterrupted_run(color_directory, tmp_path, monkeypatch, settings):
    run = color_directory / "run"  # The run's previews must not be read as a class.
    for stop_progress in (0.2, 0.6):
        with interrupt_training(monkeypatch, stop_progress):
            train(color_directory, run, steps=20, settings=settings)
        assert Checkpoint.load(run / "ckpt.pt").run["step"] == 20 * stop_progress + 1
    resumed = train(color_directory, run, steps=20, settings=settings)
    seed, before = Checkpoint.load(resumed).run["seed"], read_directory_files(run)
    assert_same_run(resumed, train(color_directory, tmp_path / "uninterrupted", steps=20, seed=seed, settings=settings))
    assert train(color_directory, run, steps=20, settings=settings) == resumed and read_directory_files(run) == before

    accumulator = EventAccumulator(str(run / "tensorboard")).Reload()
    rows = np.genfromtxt(run / "losses.csv", delimiter=",", names=True)
    assert [event.step for event in accumulator.Scalars("d_loss")] == rows["step"].tolist() == [5, 13, 20]
    assert [event.value for event in accumulator.Scalars("g_loss")] == pytest.approx(
        rows["g_loss"], abs=1e-4
    ) and accumulator.Images("samples")


def test_run_resumed_after_sigkill_and_sigterm_matches_uninterrupted_run(color_directory, invoke_cli, tmp_path):
    code = (
        "from cgan_train.engine import trainer; trainer._MIN_SECONDS_BETWEEN_SAVES = 0; "
        "from cgan_cli.main import main; main()"
    )
    arguments = [
        "train",
        color_directory,
        "--steps",
        "300",
        "--seed",
        "1",
        "--threads",
        "1",
        *(f"--set={k}={v}" for k, v in SMALL_SETTINGS.items()),
        "-o",
    ]
    run = tmp_path / "run"
    for preview_count, stop_signal in ((2, signal.SIGKILL), (4, signal.SIGTERM)):
        with subprocess.Popen(
            [sys.executable, "-c", code, *arguments, run], stderr=subprocess.PIPE, text=True
        ) as process:
            wait_until(lambda preview_count=preview_count: len(list(run.glob("previews/*.png"))) >= preview_count)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(InputError, match="Another process"):
                train(color_directory, run, steps=300)
            process.send_signal(stop_signal)
            process.send_signal(signal.SIGCONT)
            errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "same command resumes" in errors and "Traceback" not in errors
    assert "resumes at step" in invoke_cli(*arguments, run).stderr
    assert_same_run(
        run / "ckpt.pt",
        train(color_directory, tmp_path / "uninterrupted", steps=300, seed=1, threads=1, settings=SMALL_SETTINGS),
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"steps": 10}, r"steps \(stored 20, requested 10\)"),
        ({"seed": 2}, r"seed \(stored 1"),
        ({"settings": SMALL_SETTINGS | {"g_lr": 0.1}}, r"g_lr \(stored 0.001, requested 0.1\)"),
        ({"size": 8}, "image shape"),
        ({"classes": ["sea", "fire"]}, "the class names"),
        ({}, "the training images"),
    ],
)
def test_resume_with_changed_arguments_is_rejected_and_names_difference(
    color_directory, tmp_path, monkeypatch, override, message
):
    options = {"steps": 20, "seed": 1, "settings": SMALL_SETTINGS}
    with interrupt_training(monkeypatch, 0):
        train(color_directory, tmp_path / "run", **options)
    if not override:
        for path in list((color_directory / "red").iterdir())[:9]:
            path.unlink()
    before = read_directory_files(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        train(color_directory, tmp_path / "run", **options | override)
    assert read_directory_files(tmp_path / "run") == before


def test_directory_with_other_files_is_rejected(color_directory):
    with pytest.raises(InputError, match="neither empty nor a run"):
        train(color_directory, color_directory / "red", steps=1)


@pytest.mark.parametrize("preset", ["default", "cgan", "fcgan", "adcgan"])
def test_fine_tuning_preserves_outputs_of_existing_classes(tmp_path, preset):
    """The generator has no spectral norm here, because its estimate changes on every pass even with g_lr=0."""
    images = np.random.default_rng(0).integers(256, size=(30, 16, 16), dtype=np.uint8)
    first = train(
        (images, ["b", "c", "d"] * 10),
        tmp_path / "a",
        preset=preset,
        steps=5,
        seed=0,
        settings=SMALL_SETTINGS | {"ema": 0, "g_lr": 0.003, "spectral_norm": "discriminator"},
    )
    frozen_settings = {"g_lr": 0, "d_lr": 0, "batch_size": 8}
    data = images[:, :9], ["d", "a", "new", "b", "b"] * 6
    second = train(data, tmp_path / "b", start_from=first, steps=1, seed=0, settings=frozen_settings)
    old, new = Checkpoint.load(first), Checkpoint.load(second)
    assert new.classes == ("a", "b", "d", "new") and new.architecture.shape == (16, 16, 1)
    z = torch.randn(4, old.architecture.z_dim)
    expected = old.generator.train()(z, torch.tensor([0, 2, 2, 0]))
    actual = new.generator.train()(z, torch.tensor([1, 2, 2, 1]))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    key = next(key for key in old.training["discriminator"] if key.startswith("stages") and key.endswith("bias"))
    assert torch.equal(old.training["discriminator"][key], new.training["discriminator"][key])
    with pytest.raises(InputError, match="cannot change width"):
        train((images, [0] * 30), tmp_path / "c", start_from=first, settings={"width": 16})


@pytest.mark.parametrize("name", ["v1-plain.pt", "v1-resnet.pt"])
def test_format_1_checkpoint_can_be_fine_tuned(color_directory, tmp_path, name):
    tuned = train(color_directory, tmp_path / "run", start_from=STORED / name, steps=1, seed=0, settings={"g_lr": 0})
    torch.testing.assert_close(*(Checkpoint.load(path).generator.stem.weight for path in (tuned, STORED / name)))


def test_default_run_of_format_3_resumes_as_the_plain_preset(tmp_path):
    shutil.copy(STORED / "v3-unfinished.pt", tmp_path / "ckpt.pt")
    (tmp_path / ".cgan-run").touch()
    data = (np.arange(20 * 64).reshape(20, 8, 8) ** 2 % 251).astype(np.uint8), ["a", "b"] * 10
    options = {"steps": 10, "settings": {"width": 4, "d_width": 4, "batch_size": 8}}
    with pytest.raises(InputError, match=r"preset \(stored plain, requested default\)"):
        train(data, tmp_path, **options)
    train(data, tmp_path, preset="plain", **options)
    assert Checkpoint.load(tmp_path / "ckpt.pt").run["step"] == 10
    assert Checkpoint.load(STORED / "v3-unfinished.pt").run["step"] == 6


def test_balance_oversamples_rare_classes():
    data = load_dataset((np.full((101, 8, 8), 9, np.uint8), [0] * 100 + [1]))
    for balance, fraction in ((0, 1 / 101), (0.5, 10 / 110), (1, 1 / 2)):
        batches = RealBatches(data, 101 * 110, balance, torch.device("cpu"))
        assert next(batches)[1].float().mean().item() == pytest.approx(fraction, abs=0.005)


WORKER_SCRIPT = """
import os, signal, sys, torch
from cgan_train import train
from tests.support.torchrun import run_torchrun
from cgan_train.engine.step import Gan

step, rank = Gan.step, os.environ["RANK"]

def run_recorded_step(self, batches, progress):
    if progress == 0.5 and rank == "1" and sys.argv[3] == "stop":
        signal.raise_signal(signal.SIGTERM)
    losses = step(self, batches, progress)
    weights = [p.detach() for network in (self.generator, self.discriminator) for p in network.parameters()]
    torch.save((weights, losses[0]), f"{sys.argv[2]}-{rank}.pt")
    return losses

Gan.step = run_recorded_step
signal.signal(signal.SIGTERM, lambda *_: None)
options = {"steps": 8, "seed": 1, "settings": %r | {"conditioning": "tacgan"}}
if sys.argv[3] == "stop":
    try:
        train(sys.argv[1], sys.argv[2], **options)
    except Exception as error:
        print(error)
    sys.argv[3] = "resume"
train(sys.argv[1], sys.argv[2], **options)
"""


def test_two_torchrun_processes_end_with_equal_weights_and_resume(color_directory, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER_SCRIPT % REGULARIZED_SETTINGS)
    assert run_torchrun("worker.py", color_directory, "run", "stop", cwd=tmp_path).count("stopped at step 5") == 2
    (first, first_loss), (second, second_loss) = (torch.load(tmp_path / f"run-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first_loss != second_loss
    set_options = (f"--set={key}={value}" for key, value in (REGULARIZED_SETTINGS | {"conditioning": "tacgan"}).items())
    output = run_torchrun(
        "-m",
        "cgan_cli",
        "train",
        color_directory,
        "-o",
        "uninterrupted",
        "--steps=8",
        "--seed=1",
        *set_options,
        cwd=tmp_path,
    )
    assert output == "uninterrupted/ckpt.pt\n"
    assert_same_run(tmp_path / "run/ckpt.pt", tmp_path / "uninterrupted/ckpt.pt")


def test_device_cuda_does_not_fall_back_to_cpu(color_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no device cuda"):
        train(color_directory, tmp_path / "run", device="cuda")


def add_scans(directory, name, brightness, image_counts):
    """Write 200 px grayscale images. Each class has one `brightness`, with a random gradient added."""
    for split, count in zip(("train", "test"), image_counts, strict=True):
        (directory / split / name).mkdir(parents=True, exist_ok=True)
        for _ in range(count):
            rng = np.random.default_rng([brightness, number := len(list(directory.glob(f"*/{name}/*")))])
            slope = np.tensordot(rng.uniform(-1, 1, 2), np.mgrid[-1:1:200j, -1:1:200j], 1)
            pixels = brightness + slope + rng.normal(0, 1, (200, 200))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / split / name / f"{number}.png")


def test_pipeline_runs_twice_with_fine_tuning_on_200_px_images(cgan, invoke_cli, tmp_path):
    data, from_options = tmp_path / "scans", []
    add_scans(data, "dark", 40, (24, 10))
    add_scans(data, "light", 230, (12, 10))
    for run_name, classes in (("one", ["dark", "light"]), ("two", ["dark", "grey", "light"])):
        set_options = (
            "--set=batch_size=4",
            "--set=max_width=16",
            "--set=d_width=8",
            "--set=precision=fp32",
        )
        invoke_cli(
            "train", data, "-o", run_name, "--steps", 40, "--seed", 0, "--threads", 1, *set_options, *from_options
        )
        invoke_cli("export", f"{run_name}/ckpt.pt")
        options = "--check", "--json", "--images=450", "--steps=12", "--features=none"
        scores = json.loads(cgan("eval", f"{run_name}/ckpt.onnx", data, *options, quick=True).stdout)
        assert [result["name"] for result in scores["classes"]] == classes and not any(
            result["unjudged"] for result in scores["classes"]
        )
        invoke_cli("generate", f"{run_name}/ckpt.onnx", "-o", "synthetic", "--balance", data, "--force")
        synthetic = load_dataset(tmp_path / "synthetic")
        assert (
            synthetic.shape == (200, 200, 1)
            and synthetic.images[synthetic.labels == synthetic.classes.index("light")].mean() > 200
        )
        add_scans(data, "dark", 40, (4, 0))
        add_scans(data, "grey", 170, (12, 10))
        from_options = ["--from", f"{run_name}/ckpt.pt"]
    assert "grey" in synthetic.classes
