"""The `photo` preset: its fitted code, its pretrained network, and when it is the default."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

from cgan_base.errors import InputError
from cgan_data.loading.dataset import load_dataset
from cgan_export import export
from cgan_serve import Sampler
from cgan_train import train
from cgan_train.config.budget import Budget, choose_max_side
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine import trainer
from cgan_train.engine.step import Gan
from cgan_train.networks import pretrained_resnet
from cgan_train.networks.generators.conditioning.mixture import CODE_DIM, MixtureConditioner
from cgan_train.regularizers.mixture_fit import fit_mixtures
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.torchrun import run_torchrun

SETTINGS = {"width": 8, "d_width": 8, "max_width": 8, "batch_size": 4, "precision": "fp32"}
COLORS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 40, 40)}
pytestmark = pytest.mark.usefixtures("short_calibration")


def make_color_data(names, shape=(34, 20), count=8):
    rng = np.random.default_rng(0)
    colors = np.repeat([COLORS[name] for name in names], count, axis=0) + rng.normal(0, 8, (count * len(names), 3))
    images = colors[:, None, None] + rng.normal(0, 4, (len(colors), *shape, 3))
    return images.clip(0, 255).astype(np.uint8), list(np.repeat(names, count))


def train_photo(data, run_directory, steps=1, settings=SETTINGS, **options):
    return train(data, run_directory, steps=steps, seed=0, settings=settings, threads=1, progress=False, **options)


def get_nearest_colors(images):
    distances = np.linalg.norm(images.mean(axis=(1, 2))[:, None] - [*COLORS.values()], axis=2)
    return [list(COLORS)[index] for index in distances.argmin(axis=1)]


def build_conditioner(codes, labels, class_count):
    config = resolve_config(read_preset("photo", SETTINGS), (8, 8, 1))
    conditioner = MixtureConditioner(config.build_architecture((8, 8, 1), class_count), 1)
    conditioner.load_state_dict(fit_mixtures(codes, labels, class_count, torch.ones(CODE_DIM)), strict=False)
    return conditioner


def test_sampled_codes_have_the_modes_and_moments_of_each_class():
    torch.manual_seed(0)
    codes, labels = 0.1 * torch.randn(160, CODE_DIM), torch.arange(160) // 80
    codes[:20, 0] += 10
    codes[80:, 1] = 3 + 2 * torch.randn(80)
    conditioner, z = build_conditioner(codes, labels, 2), torch.randn(4000, 216)
    bimodal, wide = (conditioner(z, torch.full((4000,), label))[0] for label in (0, 1))
    assert (bimodal[:, 0] > 5).float().mean() == pytest.approx(0.25, abs=0.03)
    assert ((bimodal[:, 0] - 5).abs() < 3).float().mean() < 0.08
    torch.testing.assert_close(torch.std_mean(wide[:, 1]), torch.std_mean(codes[80:, 1]), atol=0.2, rtol=0)


def test_outlier_gets_no_component_of_its_own():
    torch.manual_seed(0)
    codes = torch.randn(48, CODE_DIM)
    codes[0] += 5
    samples = build_conditioner(codes, torch.zeros(48, dtype=torch.int64), 1)(torch.randn(2000, 216), [0] * 2000)[0]
    assert ((samples - codes[0]).norm(dim=1) < 8).float().mean() < 0.005


@given(st.integers(8, 40), st.integers(8, 40), st.sampled_from([1, 3]), st.integers(1, 5), st.booleans())
@settings(max_examples=6)
def test_fit_is_finite_for_any_shape_and_for_classes_without_variance(height, width, channels, count, flip):
    images = np.zeros((count + 1, height, width, channels), np.uint8)
    images[1:] = np.random.default_rng(0).integers(256, size=(count, 1, 1, 1))
    dataset = load_dataset((images, [0] + [1] * count), holdout=0)
    config = resolve_config(read_preset("photo", SETTINGS | {"flip": flip}), dataset.shape)
    gan = Gan(config, config.build_architecture(dataset.shape, 2))
    gan.fit_to_dataset(dataset)
    batch = torch.from_numpy(dataset.images[:2]).permute(0, 3, 1, 2) / 127.5 - 1, torch.from_numpy(dataset.labels[:2])
    assert np.isfinite(gan.step(iter([batch]), 0)).all()
    assert all(tensor.isfinite().all() for tensor in gan.generator.state_dict().values())


def test_pretrained_network_matches_the_transformers_implementation(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(layer_type="basic", depths=[1, 2, 1], hidden_sizes=[64, 128, 256])
    reference, images = transformers.ResNetModel(config), torch.rand(4, 3, 33, 40)
    reference(images)  # This moves the batch-norm statistics away from their initial values.
    renames = {"embedder.embedder.convolution": "conv1", "embedder.embedder.normalization": "bn1", "layers.": ""}
    renames |= {f"encoder.stages.{index}": f"layer{index + 1}" for index in range(3)}
    renames |= {f"layer.{index}.convolution": f"conv{index + 1}" for index in range(2)}
    renames |= {f"layer.{index}.normalization": f"bn{index + 1}" for index in range(2)}
    renames |= {"shortcut.convolution": "downsample.0", "shortcut.normalization": "downsample.1"}
    weights = reference.state_dict()
    for old, new in renames.items():
        weights = {key.replace(old, new): weight for key, weight in weights.items()}
    save_file(weights, tmp_path / "model.safetensors")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = reference.eval()((images - mean) / std, output_hidden_states=True).hidden_states[1:]
    actual = pretrained_resnet.PretrainedResNet(str(tmp_path))(2 * images - 1)
    torch.testing.assert_close(actual, list(expected), atol=1e-4, rtol=1e-4)


def test_unavailable_or_unsuitable_network_is_an_error_that_leaves_no_checkpoint(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    messages = {"owner/name": r"features=PATH.*--preset default", tmp_path / "other.safetensors": "is not a ResNet-18"}
    for source, message in messages.items():
        with pytest.raises(InputError, match=message):
            train_photo(make_color_data(["red", "blue"]), tmp_path / "run", settings=SETTINGS | {"features": source})
        assert not (tmp_path / "run/ckpt.pt").exists()


def test_default_above_32_px_fine_tunes_with_a_new_class_and_exports_without_the_network(tmp_path, monkeypatch):
    first = train_photo(make_color_data(["green", "red"]), tmp_path / "first", settings=SETTINGS | {"g_lr": 0})
    second = train_photo(make_color_data(list(COLORS)), tmp_path / "second", start_from=first)
    checkpoints = [Checkpoint.load(path) for path in (first, second)]
    assert [checkpoint.run["preset"] for checkpoint in checkpoints] == ["photo", "photo"]
    torch.testing.assert_close(*(checkpoint.generator.thumbnail_basis for checkpoint in checkpoints))
    shapes = {tensor.shape for tensor in tree_leaves(torch.load(second)) if torch.is_tensor(tensor)}
    assert (96, 64, 3, 3) in shapes and (256, 256, 3, 3) not in shapes  # The first is trained and the second frozen.
    monkeypatch.delattr(pretrained_resnet, "_read_weights")
    classes = list(COLORS) * 4
    assert get_nearest_colors(Sampler(export(second).path).sample(classes, seed=0)) == classes


@pytest.mark.parametrize(
    ("shape", "overrides"), [((32, 32), {}), ((34, 20), {"conditioning": "acgan"})], ids=["small", "other settings"]
)
def test_default_preset_remains_for_small_images_and_for_its_own_settings(tmp_path, shape, overrides):
    checkpoint = train_photo(make_color_data(["red", "blue"], shape), tmp_path, settings=SETTINGS | overrides)
    assert Checkpoint.load(checkpoint).run["preset"] == "default"


def test_stored_run_keeps_its_preset_and_size(tmp_path):
    data = make_color_data(["red", "blue"], (70, 20))
    train_photo(data, tmp_path, preset="default")
    checkpoint = Checkpoint.load(train_photo(data, tmp_path, steps=2))
    assert (checkpoint.run["preset"], checkpoint.run["step"], checkpoint.architecture.shape[0]) == ("default", 2, 70)


def test_size_grows_with_the_budget_and_is_reported(tmp_path, monkeypatch, capsys):
    config = resolve_config(read_preset("photo", {}), (256, 256, 3))
    assert [choose_max_side(config, Budget(minutes, None), "cpu") for minutes in (1, 10, 120, 600)] == [
        64,
        64,
        128,
        256,
    ]
    monkeypatch.setattr("cgan_train.run.validate_budget", lambda *_: None)
    data = make_color_data(["red", "blue"], (128, 32))
    for minutes in (1e-5, 2e-5):
        checkpoint = train(data, tmp_path, minutes=minutes, seed=0, settings=SETTINGS, device="cpu")
        assert Checkpoint.load(checkpoint).architecture.shape == (64, 16, 3)
    assert capsys.readouterr().err.count("64 px is the largest size") == 1


def test_extended_run_matches_an_uninterrupted_one_without_decay(tmp_path):
    data, settings = make_color_data(["red", "blue"]), SETTINGS | {"decay": 0, "flip": True}
    train_photo(data, tmp_path / "extended", 2, settings)
    paths = [train_photo(data, tmp_path / name, 4, settings) for name in ("extended", "uninterrupted")]
    assert len({Checkpoint.load(path).compute_weights_hash() for path in paths}) == 1


def test_quality_score_detects_swapped_classes_and_the_best_generator_is_kept(tmp_path, monkeypatch, capsys):
    data = make_color_data(["blue", "red"])
    checkpoint = Checkpoint.load(train_photo(data, tmp_path))
    swapped = load_dataset((data[0], data[1][::-1]), holdout=0)
    swapped_quality = trainer.compute_quality(checkpoint, swapped, torch.device("cpu"))
    assert checkpoint.run["quality"] > 0.9 and swapped_quality < 0.1
    monkeypatch.setattr(trainer, "compute_quality", lambda *_: 0.5)
    train(data, tmp_path, steps=2, settings=SETTINGS, threads=1)
    assert Checkpoint.load(tmp_path / "best.pt").compute_weights_hash() == checkpoint.compute_weights_hash()
    assert "best.pt contains the earlier generator" in capsys.readouterr().err


def test_two_torchrun_processes_train_it(color_directory, tmp_path):
    options = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    arguments = ["train", color_directory, "-o", "run", "--preset=photo", "--steps=3", "--seed=0", *options]
    run_torchrun("-m", "cgan_cli", *arguments, cwd=tmp_path)
    run = Checkpoint.load(tmp_path / "run/ckpt.pt").run
    assert run["processes"] == 2 and run["quality"] > 0.9
