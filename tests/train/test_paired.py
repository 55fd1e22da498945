"""The networks and the training step for input images, masks and vectors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from cgan_base.errors import InputError
from cgan_data.conditions import CONDITION_TYPES
from cgan_train import train
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine.step import Gan
from cgan_train.networks.layers.conditional_norm import ConditionalBatchNorm
from cgan_train.networks.layers.spatial_norm import SpatialNorm
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.pairs import PRESETS, SMALL_SETTINGS, make_box_dataset, save_images


def make_condition(condition_name, shape):
    fields = {
        "input": {"shape": (*shape[:2], 3)},
        "mask": {"shape": shape[:2], "values": (0, 3, 200)},
        "vector": {"shape": (2,), "columns": ("a", "b"), "low": (0, -5), "high": (1, 500)},
    }
    return CONDITION_TYPES[condition_name](**fields[condition_name])


def build_gan_and_batches(condition_name, shape=(16, 20, 1), **overrides):
    """Return a `Gan` and an infinite iterator that repeats one batch."""
    config = resolve_config(read_preset(PRESETS[condition_name], SMALL_SETTINGS | overrides), shape)
    condition = make_condition(condition_name, shape)
    batch = torch.rand(4, shape[2], *shape[:2]) * 2 - 1, torch.from_numpy(condition.make_dummy_inputs(4))
    return Gan(config, config.build_architecture(shape, 0, condition)), iter(lambda: batch, None)


@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_spade_on_uniform_mask_equals_conditional_batch_norm(training):
    """They differ within two pixels of the border, where SPADE's two convolutions read padding."""
    spade, batch_norm = (
        SpatialNorm(6, value_count=3, hidden_channels=5, z_dim=2).train(training),
        ConditionalBatchNorm(6, 3).train(training),
    )
    spade.style.weight.zero_()
    hidden = (spade.hidden.weight.sum(dim=(2, 3)).T + spade.hidden.bias).relu()
    batch_norm.gain.weight[:] = 1 + hidden @ spade.gain.weight.sum(dim=(2, 3)).T + spade.gain.bias
    batch_norm.bias.weight[:] = hidden @ spade.bias.weight.sum(dim=(2, 3)).T + spade.bias.bias
    x, label = 3 * torch.randn(4, 6, 9, 10) + 1, torch.tensor([2, 0, 1, 2])
    one_hot_masks = {9: functional.one_hot(label).float()[:, :, None, None].expand(-1, -1, 9, 10)}
    actual, expected = spade(x, (one_hot_masks, torch.randn(4, 2))), batch_norm(x, label)
    torch.testing.assert_close(actual[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2])
    assert not torch.allclose(expected, batch_norm(x, (label + 1) % 3), atol=0.1)


def test_unet_output_is_independent_of_mode_and_batch_size():
    gan, batches = build_gan_and_batches("input", (32, 32, 3))
    gan.step(batches, 0)
    z, inputs = torch.randn(4, 8), next(batches)[1]
    training_output = gan.generator.train()(z, inputs)
    single_outputs = [gan.generator.eval()(z[index, None], inputs[index, None]) for index in range(4)]
    torch.testing.assert_close(torch.cat(single_outputs), training_output, atol=1e-4, rtol=0)
    assert not torch.allclose(gan.generator(-z, inputs), training_output, atol=1e-3)


def test_vector_conditioned_norm_starts_as_unconditional_batch_norm():
    gan, batches = build_gan_and_batches("vector")
    _, (hidden, *_) = gan.generator.condition(torch.randn(4, 8), next(batches)[1])
    norm, x = gan.generator.norms[0], torch.randn(4, gan.generator.norms[0].norm.num_features, 3, 3)
    torch.testing.assert_close(norm(x, hidden), norm.norm(x), atol=0.02, rtol=0)


def test_patch_score_depends_only_on_its_patch_of_both_images():
    gan, batches = build_gan_and_batches("input", (64, 64, 1))
    (images, inputs), discriminator = next(batches), gan.discriminator.eval()
    before = discriminator(images, inputs)[0]
    assert before.shape == (4, 16 * 16)
    corner = torch.zeros(64, 64, dtype=torch.bool)
    corner[:4, :4] = True
    for changed in ((images + corner, inputs), (images, inputs ^ (128 * corner[..., None]).byte())):
        has_changed = (discriminator(*changed)[0] != before).view(4, 16, 16)
        assert has_changed[:, 0, 0].all() and not has_changed[:, 5:].any() and not has_changed[:, :, 5:].any()


@pytest.mark.parametrize(
    ("condition_name", "override"),
    [
        ("input", {"l1": 0}),
        ("input", {"conditioning": "none"}),
        ("mask", {"feature_matching": 0}),
        ("mask", {"scales": 1}),
    ],
)
def test_each_loss_term_changes_generator_gradient(condition_name, override):
    def compute_gradient(**overrides):
        torch.manual_seed(0)
        gan, batches = build_gan_and_batches(condition_name, **overrides)
        gan.step(batches, 0)
        return list(gan.generator.parameters())[-1].grad

    assert torch.equal(compute_gradient(), compute_gradient()) and not torch.allclose(
        compute_gradient(), compute_gradient(**override)
    )


def test_l1_loss_is_weighted_mean_absolute_error():
    gan, batches = build_gan_and_batches("input", g_lr=0, l1=3)
    real, inputs = next(batches)
    torch.manual_seed(1)
    expected = 3 * (gan.generator(torch.randn(4, 8), inputs) - real).abs().mean().item()
    torch.manual_seed(1)
    assert gan.step(batches, 0).g_class_loss == pytest.approx(expected, rel=1e-4)


SETTING_CHOICES = {
    "discriminator": ["patch", "plain", "resnet"],
    "conditioning": ["concat", "none"],
    "loss": ["hinge", "wasserstein"],
    "spectral_norm": ["none", "both"],
    "scales": [1, 3],
    "feature_matching": [0, 1],
    "r1": [0, 1],
    "augment": ["none", "color,cutout"],
}


@pytest.mark.usefixtures("short_calibration")
@given(
    st.sampled_from(list(PRESETS)),
    st.fixed_dictionaries({key: st.sampled_from(values) for key, values in SETTING_CHOICES.items()}),
    st.tuples(st.integers(8, 40), st.integers(8, 40), st.sampled_from([1, 3])),
)
@settings(max_examples=25)
def test_setting_combinations_train_at_any_size_and_depend_on_condition(condition_name, overrides, shape):
    torch.manual_seed(0)
    gan, batches = build_gan_and_batches(condition_name, shape, **overrides)
    assert np.isfinite(gan.step(batches, 0)).all()
    assert all(
        parameter.grad is not None for parameter in (*gan.generator.parameters(), *gan.discriminator.parameters())
    )
    conditions = next(batches)[1]
    first, second = gan.ema.copy_with_calibrated_batch_norm(conditions, 8, 4)(torch.ones(2, 8), conditions[:2])
    assert first.shape == (shape[2], *shape[:2]) and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("pix2pix", {"generator": "resnet"}, "cannot be combined with g_conditioning"),
        ("default", {"generator": "unet"}, "cannot be combined with g_conditioning"),
        ("spade", {"conditioning": "projection"}, "cannot use masks"),
        ("vector", {"conditioning": "acgan"}, "cannot use vectors"),
        ("spade", {"discriminator": "mlp"}, "cannot use masks"),
        ("acgan", {"discriminator": "patch"}, "cannot be combined with discriminator=patch"),
        ("pix2pix", {"augment": "translation"}, "misalign the images with their input images"),
    ],
)
def test_incompatible_settings_are_rejected(preset, overrides, message):
    with pytest.raises(InputError, match=message):
        read_preset(preset, overrides)


def test_paired_directories_are_not_read_as_two_classes(tmp_path):
    images, conditions = make_box_dataset(8)
    save_images(tmp_path / "d" / "input", conditions["input"])
    save_images(tmp_path / "d" / "target", images)
    with pytest.raises(InputError, match="add --preset pix2pix"):
        train(tmp_path / "d", tmp_path / "run", steps=1)


def test_fine_tuning_keeps_the_scale_of_vectors_and_the_values_of_masks(paired, tmp_path):
    images, conditions = make_box_dataset(20, seed=1)
    source = paired["vector"].with_suffix(".pt")
    tuned = train((images, conditions["vector"] / 2), tmp_path / "a", start_from=source, steps=1, seed=0)
    assert Checkpoint.load(tuned).architecture.condition == Checkpoint.load(source).architecture.condition
    with pytest.raises(InputError, match=r"does not match the checkpoint.*values are 0, 7, 255"):
        train((images, conditions["mask"] // 2), tmp_path / "b", start_from=paired["mask"].with_suffix(".pt"), steps=1)
