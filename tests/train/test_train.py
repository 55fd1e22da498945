"""Networks, presets, seeds, failures and checkpoint loading in single-process training."""

import csv
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from cgan_base.errors import CganError, InputError
from cgan_export import export
from cgan_serve import Sampler
from cgan_train import train
from cgan_train.config.budget import Budget, resolve_widths
from cgan_train.config.loader import PRESETS, read_preset, resolve_config
from cgan_train.engine import trainer
from cgan_train.engine.ema import ModelEma
from cgan_train.engine.step import Gan
from cgan_train.losses import StepLosses, hinge
from cgan_train.networks.discriminators.conditioning.projection import Projection
from cgan_train.networks.generators import GENERATORS
from cgan_train.networks.layers.resampling import DownConv, UpConv
from cgan_train.storage.checkpoint import Checkpoint
from tests.support import pairs

CLASS_PRESETS = sorted(PRESETS.keys() - {*pairs.PRESETS.values()})
SMALL_SETTINGS = {"width": 8, "d_width": 8, "batch_size": 8}


def load_weights(path):
    return Checkpoint.load(path).generator.state_dict()


def test_hinge_loss_and_projection_match_analytic_values():
    real, fake = torch.tensor([2.0, 0.5]), torch.tensor([-3.0, 1.0])
    assert hinge.compute_discriminator_loss(real, fake) == (0 + 0.5) / 2 + (0 + 2) / 2
    assert hinge.compute_generator_loss(fake) == 1
    head = Projection(feature_count=2, class_count=2)
    values = {"psi.weight": [[1.0, 2]], "psi.bias": [0.5], "embedding.weight": [[10.0, 0], [0, 100]]}
    head.load_state_dict({key: torch.tensor(value) for key, value in values.items()})
    assert head(torch.tensor([[3.0, 4], [3, 4]]), torch.tensor([0, 1])).tolist() == [41.5, 411.5]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 9), st.integers(2, 9))
@settings(max_examples=20)
def test_fused_resampling_convolutions_match_unfused_forms(in_channels, out_channels, height, width):
    x = torch.randn(2, in_channels, height, width)
    up, down = UpConv(in_channels, out_channels), DownConv(in_channels, out_channels)
    for layer in (up, UpConv(in_channels, out_channels, kernel_size=5)):
        torch.testing.assert_close(layer.train()(x), layer.eval()(x))
    torch.testing.assert_close(
        down(x), functional.avg_pool2d(functional.conv2d(x, down.weight, down.bias, padding=1), 2)
    )


@given(st.sampled_from(CLASS_PRESETS), st.integers(8, 70), st.integers(8, 70), st.sampled_from([1, 3]))
@settings(max_examples=30)
def test_every_preset_supports_any_image_shape(preset, height, width, channels):
    shape = (height, width, channels)
    config = resolve_config(read_preset(preset, SMALL_SETTINGS), shape)
    architecture = config.build_architecture(shape, class_count=2)
    gan, label = Gan(config, architecture), torch.tensor([0, 1])
    images = gan.generator(torch.randn(2, config.z_dim), label)
    scores = gan._run_discriminator(gan.discriminator, gan._add_feature_maps(images), label)[0]
    assert images.shape == (2, channels, height, width) and (len(scores), scores.ndim) == (2, 1 + (preset == "photo"))


@pytest.mark.parametrize(
    ("side", "generator", "discriminator"),
    [(32, (256,) * 4, [128] * 4), (128, (1024, 1024, 512, 256, 128, 64), [64, 128, 256, 512, 1024, 1024])],
)
def test_sngan_has_the_published_widths_and_spectral_norm(side, generator, discriminator):
    config = resolve_config(read_preset("sngan", {}), (side, side, 3))
    architecture = config.build_architecture((side, side, 3), class_count=10)
    assert (architecture.widths, architecture.stem_size, architecture.z_dim) == (generator, (4, 4), 128)
    blocks = [stage[0] for stage in Gan(config, architecture).discriminator.stages]
    assert [block.conv2.out_channels for block in blocks] == discriminator
    assert torch.linalg.matrix_norm(blocks[1].conv1.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.1)


def test_default_networks_grow_with_the_budget():
    config = resolve_config(read_preset("default", {}), (28, 28, 1))
    for budgets in (
        [Budget(minutes, None) for minutes in (0.5, 10, 600)],
        [Budget(None, n) for n in (9, 5000, 10**6)],
    ):
        small, middle, large = (resolve_widths(config, (28, 28, 1), budget).width for budget in budgets)
        assert small < middle < large


def test_ema_copy_has_recalibrated_batch_norm_statistics():
    config = resolve_config(read_preset("default", {"z_dim": 4, "width": 8}), (8, 8, 1))
    generator_in_training = GENERATORS["plain"](config.build_architecture((8, 8, 1), class_count=2))
    ema, before = (
        ModelEma(generator_in_training, half_life_fraction=0.5),
        generator_in_training.stem.bias.detach().clone(),
    )
    generator_in_training.stem.bias.data += 10
    ema.update(step=2)
    generator = ema.copy_with_calibrated_batch_norm(torch.tensor([0, 1]), z_dim=4, batch_size=64)
    torch.testing.assert_close(generator.stem.bias, before + 5)
    assert generator.norms[0].norm.running_mean.mean().item() == pytest.approx(5, abs=0.3)
    assert not generator.training and not generator_in_training.norms[0].norm.running_mean.any()


@pytest.fixture(scope="module")
def export_reports():
    """Export reports by architecture. Presets that differ only in the discriminator share one export."""
    return {}


@pytest.mark.usefixtures("short_calibration")
@pytest.mark.parametrize("preset", CLASS_PRESETS)
def test_every_preset_trains_and_exports_with_graph_rewrites(preset, tmp_path, export_reports):
    images = np.random.default_rng(0).integers(256, size=(20, 18, 27), dtype=np.uint8)
    checkpoint = train((images, ["b", "a"] * 10), tmp_path, preset=preset, steps=3, seed=0, settings=SMALL_SETTINGS)
    architecture = Checkpoint.load(checkpoint).architecture
    if architecture not in export_reports:
        export_reports[architecture] = export(checkpoint)
    report = export_reports[architecture]
    operators = {node.op_type for node in onnx.load(report.path).graph.node}
    assert not operators & {"BatchNormalization", "Resize"}
    assert any("Winograd" in name for name in report.rewrites) == (architecture.body != "mlp")
    sampler = Sampler(report.path)
    assert sampler.classes == ["a", "b"] and sampler.sample("a").shape == (1, 18, 27, 1)


def test_seeded_run_is_reproducible_at_any_preview_frequency(color_directory, tmp_path, monkeypatch):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first = train(color_directory, tmp_path / "a", steps=5, seed=1, settings=SMALL_SETTINGS, threads=1)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    other = train(color_directory, tmp_path / "b", steps=5, seed=2, settings=SMALL_SETTINGS, threads=1)
    monkeypatch.setattr(trainer, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    repeated = train(color_directory, tmp_path / "c", steps=5, seed=1, settings=SMALL_SETTINGS, threads=1)
    assert len(list((tmp_path / "c/previews").iterdir())) == 5
    torch.testing.assert_close(load_weights(first), load_weights(repeated), rtol=0, atol=0)
    assert not torch.equal(load_weights(first)["stem.weight"], load_weights(other)["stem.weight"])


def test_run_with_time_budget_finishes_and_logs_losses(color_directory, tmp_path):
    run = Checkpoint.load(train(color_directory, tmp_path / "run", minutes=0.005, seed=0, settings=SMALL_SETTINGS)).run
    with (tmp_path / "run/losses.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert run["progress"] == 1 and run["seconds"] >= 0.3
    assert int(last["step"]) == run["step"] and 0 < float(last["d_loss"]) < 10


@pytest.mark.parametrize("failure", ["nan loss", "nan weights", "collapse"])
def test_failed_run_keeps_last_healthy_checkpoint(color_directory, tmp_path, monkeypatch, failure):
    step = Gan.step

    def run_failing_step(self, batches, progress):
        if progress < 0.3:
            return step(self, batches, progress)
        self.generator.stem.weight.data.fill_(0 if failure == "collapse" else torch.nan)
        return step(self, batches, progress) if failure == "nan loss" else StepLosses(1, 1, 0, 0)

    monkeypatch.setattr(Gan, "step", run_failing_step)
    monkeypatch.setattr(trainer, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(CganError, match="collapsed for 'blue', 'red'" if failure == "collapse" else "diverged"):
        train(color_directory, tmp_path / "run", steps=10, seed=0, settings=SMALL_SETTINGS | {"ema": 0})
    checkpoint = Checkpoint.load(tmp_path / "run/ckpt.pt")
    assert checkpoint.run["step"] in (2, 3) and checkpoint.generator.stem.weight.abs().sum() > 0
    assert ("collapsed by step 10" in str(checkpoint.collapse_message)) == (failure == "collapse")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "SNGAN"}, "Did you mean 'sngan'"),
        ({"settings": {"batchsize": 8}}, "Did you mean 'batch_size'"),
        ({"settings": {"batch_size": "8.5"}}, "batch_size must be an integer from 2 to 8192"),
        ({"settings": {"batch_size": 8.0}}, "batch_size must be an integer"),
        ({"settings": {"dropout": 1}}, "dropout must be a number from 0 to 0.9, not 1"),
        ({"settings": {"g_lr": "nan"}}, "g_lr must be a number"),
        ({"settings": {"loss": "other"}}, "Choose from 'hinge'"),
        ({"settings": {"augment": "colour"}}, "Did you mean 'color'"),
        ({"settings": {"batch_norm": "maybe"}}, "true or false"),
        ({"minutes": 1, "steps": 1}, "not both"),
        ({"minutes": 0}, "above 0"),
        ({"size": 512}, "from 8 to 256"),
    ],
)
def test_invalid_settings_are_rejected_before_any_write(color_directory, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(color_directory, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_corrupt_foreign_and_newer_checkpoints_are_rejected(color_directory, tmp_path):
    path = train(color_directory, tmp_path / "run", steps=1, seed=0, settings=SMALL_SETTINGS)
    checkpoint, content = Checkpoint.load(path), bytearray(path.read_bytes())
    (tmp_path / "truncated.pt").write_bytes(content[:5000])
    content[content.index(checkpoint.generator.stem.weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "flipped.pt").write_bytes(content)
    torch.save(Payload(tmp_path / "ran"), tmp_path / "code.pt")
    torch.save(checkpoint.generator.state_dict(), tmp_path / "foreign.pt")
    torch.save({"cgan_checkpoint": 99}, tmp_path / "newer.pt")
    replace(checkpoint, architecture=replace(checkpoint.architecture, z_dim=3)).save(tmp_path / "mismatched.pt")
    messages = {"truncated": "corrupt", "flipped": "checksum", "code": "will not load", "foreign": "not written by"}
    for name, message in (
        messages | {"newer": "format 99", "mismatched": "inconsistent", "missing": "not exist"}
    ).items():
        with pytest.raises(InputError, match=f"{name}.pt.*{message}"):
            Checkpoint.load(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("seed", [0, 1])
def test_default_preset_gives_diverse_images_with_correct_orientation(tmp_path, seed):
    """Each class has 40 images: one has a horizontal brightness gradient, the other a vertical one."""
    ramp, labels = np.tile(np.linspace(0, 1, 16), (16, 1)), np.arange(80) % 2
    images = np.stack([ramp, ramp.T])[labels] * np.random.default_rng(0).uniform(0.5, 1, (80, 1, 1))
    checkpoint = Checkpoint.load(train((images, labels), tmp_path, steps=400, seed=seed, threads=1))
    samples = checkpoint.generator(torch.randn(40, checkpoint.architecture.z_dim), torch.arange(40) % 2).detach()[:, 0]
    samples[1::2] = samples[1::2].mT.clone()
    assert (samples[:, :, 8:].mean(dim=(1, 2)) > samples[:, :, :8].mean(dim=(1, 2)) + 0.2).all()
    assert not checkpoint.run["collapsed"] and samples[::2].std(dim=0).mean() > 0.02
