"""Losses and regularizers against analytically derived values, and combinations of the settings."""

import math
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from cgan_data.conditions import LabelCondition
from cgan_data.formats import disks
from cgan_data.loading.dataset import load_dataset
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.config.schema import SPECTRAL_NORMS
from cgan_train.engine.step import Gan
from cgan_train.losses import LOSSES
from cgan_train.networks.discriminators.backbones import BACKBONES
from cgan_train.networks.discriminators.conditioning import HEADS
from cgan_train.networks.discriminators.conditioning.reacgan import compute_data_to_data_loss
from cgan_train.networks.generators import GENERATORS
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import SelfAttention
from cgan_train.networks.layers.conditional_norm import apply_modulated_batch_norm
from cgan_train.networks.layers.initialize import INITIALIZERS
from cgan_train.regularizers.augment import AUGMENTATIONS, apply_cutout, jitter_color, translate_randomly
from cgan_train.regularizers.coverage import compute_feature_distance, compute_reconstruction_loss
from cgan_train.regularizers.gradients import compute_gradient_penalty, compute_r1_penalty
from cgan_train.regularizers.lecam import LeCam

SMALL_SETTINGS = {"width": 8, "d_width": 8, "batch_size": 6, "z_dim": 12}
LABELS = torch.arange(6) % 3


def build_gan(shape=(16, 16, 3), preset="default", class_count=3, **overrides):
    config = resolve_config(read_preset(preset, overrides), shape)
    return Gan(config, config.build_architecture(shape, class_count))


def generate_batches(shape):
    return ((torch.rand(6, shape[2], *shape[:2]) * 2 - 1, LABELS) for _ in count())


@pytest.mark.parametrize(
    ("name", "discriminator", "generator"),
    [
        ("hinge", 0 + 1 + math.log(3), -math.log(3)),
        ("cross_entropy", -math.log(0.9 * 0.25), -math.log(0.75)),
        ("wasserstein", -math.log(3), -math.log(3)),
    ],
)
def test_adversarial_losses(name, discriminator, generator):
    real, fake = torch.tensor([9.0]).log(), torch.tensor([3.0]).log()  # The probabilities 0.9 and 0.75.
    assert LOSSES[name].compute_discriminator_loss(real, fake) == pytest.approx(discriminator)
    assert LOSSES[name].compute_generator_loss(fake) == pytest.approx(generator)


@pytest.mark.parametrize(
    ("name", "real", "fake", "discriminator", "generator"),
    [
        ("acgan", [0.2, 0.8], [0.7, 0.3], 0.8 * 0.3, 0.3),
        ("fcgan", [0.1, 0.8, 0.1], [0.1, 0.3, 0.6], 0.8 * 0.6, 0.3),
        ("tacgan", [0.2, 0.8], [0.7, 0.3], 0.8 * 0.7, 0.3 / 0.7),
        ("adcgan", [0.1, 0.1, 0.7, 0.1], [0.1, 0.1, 0.2, 0.6], 0.7 * 0.6, 0.2 / 0.6),
        ("none", [0.5, 0.5], [0.5, 0.5], 1, 1),
    ],
)
def test_class_losses_equal_negative_log_probabilities(name, real, fake, discriminator, generator):
    """The label is 1 of two classes. A classifier uses the features as its logits; the twin reverses them."""
    head, identity = HEADS[name](len(real), 2), torch.eye(len(real))
    weights = {"classifier.weight": identity, "twin.weight": identity.flip(0)}
    head.load_state_dict({key: weights.get(key, 0 * value) for key, value in head.state_dict().items()})
    real, fake, label = torch.tensor([real]).log(), torch.tensor([fake]).log(), torch.tensor([1])
    assert head.compute_discriminator_loss(real, fake, label).item() == pytest.approx(
        -math.log(discriminator), abs=1e-6
    )
    assert head.compute_generator_loss(fake, label).item() == pytest.approx(-math.log(generator), abs=1e-6)


def test_guided_loss_is_zero_when_fakes_are_classified_as_well_as_real_images():
    head, label = HEADS["guided"](2, 2), torch.tensor([1, 1])
    head.classifier.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    real = torch.tensor([[0.2, 0.8], [0.8, 0.2]]).log()  # The margin violations are 0 and log 4.
    assert head.compute_discriminator_loss(real, real, label).item() == pytest.approx(-math.log(0.8 * 0.2) / 2)
    assert head.compute_generator_loss(torch.tensor([[3.0, 0], [0, 9]]), label).item() == pytest.approx(
        1.5 - math.log(2)
    )
    assert head.compute_generator_loss(torch.tensor([[1.0, 0], [0, 9]]), label).item() == 0


def test_encoder_stays_near_prior_on_uniform_images_at_high_learning_rate():
    gan = build_gan((32, 32, 3), **SMALL_SETTINGS, g_lr=0.02)
    images = torch.ones(6, 3, 32, 32) * (LABELS.view(-1, 1, 1, 1) - 1)
    losses = [gan.step(iter([(images, LABELS)]), 0).g_class_loss for _ in range(20)]
    assert all(loss < 50 for loss in losses)


def test_coverage_losses():
    """The encoder's weights are set so that it outputs N(3, 2^2) for every input."""
    gan = build_gan((40, 9, 1), z_dim=1, width=8, d_width=8)
    encoder, real, label = gan.networks["encoder"], torch.zeros(2, 1, 40, 9), torch.tensor([0, 1])
    encoder.body[-1].load_state_dict({"weight": torch.zeros(2, 256), "bias": torch.tensor([3, math.log(4)])})
    latents = encoder(real, label, torch.tensor([[0.5], [-7]]))
    assert latents.z.flatten().tolist() == pytest.approx([4, -7])
    assert latents.kl_divergence.item() == pytest.approx(6 - math.log(2))
    fake = torch.tensor([0.1, 9]).view(2, 1, 1, 1).expand_as(real)
    assert compute_reconstruction_loss(latents, real, fake).item() == pytest.approx(5 * 0.1 + 0.015 * (6 - math.log(2)))
    assert compute_feature_distance(torch.tensor([[1.0, -3], [0, 0]]), torch.tensor([[2.0, -3], [9, 9]])).item() == 0.25


@pytest.mark.parametrize("has_bf16", [False, True])
def test_fastest_precision_uses_bf16_only_with_cpu_support(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    gan, dtypes = build_gan(**SMALL_SETTINGS), []
    gan.generator.stem.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    gan.step(generate_batches((16, 16, 3)), 0)
    assert dtypes == [torch.bfloat16 if has_bf16 else torch.float32]


def test_data_to_data_cross_entropy():
    embeddings, proxies = torch.tensor([[2.0, 0], [-1, 0], [3, 4]]), torch.tensor([[1.0, 0], [1, 0], [0, 5]])
    # For each image: its margin to the proxy, and its margins to the images of other classes.
    margins = [(0, [0.58]), (-1.98, [0]), (-0.18, [0.58, 0])]
    expected = np.mean([math.log(1 + sum(math.exp((n - p) / 0.5) for n in others)) for p, others in margins])
    assert compute_data_to_data_loss(embeddings, proxies, torch.tensor([0, 0, 1])).item() == pytest.approx(expected)


def test_penalties():
    weight = torch.tensor([3.0, 4], requires_grad=True)
    real, fake = torch.randn(2, 5, 1, 1, 2)

    def compute_score(x):
        return x.flatten(1) @ weight

    assert (
        compute_gradient_penalty(compute_score, real, fake).item() == 16
        and compute_r1_penalty(compute_score, real).item() == 12.5
    )
    assert torch.autograd.grad(compute_r1_penalty(compute_score, real), weight)[0].tolist() == pytest.approx([3, 4])
    assert LeCam()(torch.tensor([2.0, -1]), torch.tensor([-3.0, -1])).item() == pytest.approx(
        (2.02**2 + 3.005**2 + 1.005**2) / 2
    )


def test_augmentations_have_documented_ranges_and_are_differentiable():
    single_pixel = functional.pad(torch.ones(400, 1, 1, 1), (7, 8, 3, 4))
    assert {tuple(index[2:]) for index in translate_randomly(single_pixel).nonzero().tolist()} == {
        (y, x) for y in (2, 3, 4) for x in range(5, 10)
    }
    cutout_areas = (apply_cutout(torch.ones(400, 3, 8, 16)) == 0).sum(dim=(1, 2, 3)) / 3
    assert cutout_areas.max() == 4 * 8 and cutout_areas.min() >= 2 * 4
    shifts = jitter_color(torch.zeros(400, 3, 2, 2))
    assert 0.45 < shifts.abs().max() <= 0.5 and shifts.flatten(1).std(dim=1).max() < 1e-6
    for augment in AUGMENTATIONS.values():
        x = torch.randn(4, 3, 9, 12, requires_grad=True)
        assert torch.autograd.grad(augment(x).square().sum(), x)[0].abs().sum(dim=(1, 2, 3)).all()


def test_attention_starts_as_identity_and_matches_dot_product_attention():
    layer, x = SelfAttention(16), torch.randn(2, 16, 6, 4)
    assert torch.equal(layer(x), x)
    layer.gamma.data.fill_(0.5)
    feature_maps = layer.query(x), *(functional.max_pool2d(item(x), 2) for item in (layer.key, layer.value))
    attended = functional.scaled_dot_product_attention(*(item.flatten(2).mT for item in feature_maps), scale=1)
    torch.testing.assert_close(layer(x), x + 0.5 * layer.out(attended.mT.reshape(2, 8, 6, 4)))


SETTING_CHOICES = {
    "generator": GENERATORS.keys() - {"unet", "photo"},
    "discriminator": BACKBONES.keys() - {"patch", "frozen"},
    "g_conditioning": [
        name
        for name, conditioner in CONDITIONERS.items()
        if conditioner.condition_type is LabelCondition and not conditioner.outputs_code
    ],
    "conditioning": HEADS,
    "loss": LOSSES,
    "spectral_norm": SPECTRAL_NORMS,
    "init": INITIALIZERS,
    "noise": ["normal", "uniform"],
    "batch_norm": [True, False],
    "attention": [0, 16],
    "stem": [7, 8],
    "d_steps": [1, 2],
    "reuse_fakes": [True, False],
    "precision": ["fp32", "fp32", "fp32", "bf16"],
    "dropout": [0, 0.3],
    "r1": [0, 1],
    "lecam": [0, 0.3],
    "coverage": [0, 1],
    "augment": ["none", "color,translation,cutout"],
}


@pytest.mark.usefixtures("short_calibration")
@given(
    st.fixed_dictionaries({key: st.sampled_from(sorted(values)) for key, values in SETTING_CHOICES.items()}),
    st.tuples(st.integers(8, 36), st.integers(8, 36), st.sampled_from([1, 3])),
)
@settings(max_examples=50)
def test_setting_combinations_train_and_generator_depends_on_label(overrides, shape):
    torch.manual_seed(0)
    gan = build_gan(shape, **SMALL_SETTINGS | overrides)
    for step in (1, 2):
        assert np.isfinite(gan.step(generate_batches(shape), 0)).all()
        gan.ema.update(step)
    for network in gan.networks.values():
        assert all(parameter.grad is not None for parameter in network.parameters())
    generator, z = gan.ema.copy_with_calibrated_batch_norm(LABELS, 12, 2), torch.randn(1, 12).expand(2, -1)
    first, second = generator(z, torch.tensor([0, 1]))
    assert first.shape == (shape[2], *shape[:2]) and not torch.equal(first, second)


@pytest.mark.parametrize("method", HEADS)
def test_only_unconditional_head_ignores_label(method):
    discriminator, images = (
        build_gan(**SMALL_SETTINGS, conditioning=method).discriminator.eval(),
        torch.randn(6, 3, 16, 16),
    )

    def compute_objective(labels):
        scores, features = discriminator(images, labels)
        return (scores.sum() + discriminator.head.compute_generator_loss(features, labels)).item()

    assert (compute_objective(LABELS) == compute_objective((LABELS + 1) % 3)) == (method == "none")


@pytest.mark.parametrize(
    "override",
    [
        {"class_weight": 0.1},
        {"r1": 10},
        {"lecam": 10},
        {"coverage": 0},
        {"augment": "cutout"},
        {"dropout": 0.5},
        {"leak": 0.5},
        {"d_steps": 2},
        {"reuse_fakes": False},
        {"spectral_norm": "both"},
    ],
)
def test_each_setting_changes_gradients(override):
    def compute_gradients(**overrides):
        torch.manual_seed(0)
        gan = build_gan(**SMALL_SETTINGS, conditioning="acgan", **overrides)
        gan.step(generate_batches((16, 16, 3)), 0)
        return gan.discriminator.head.psi.parametrizations.weight.original.grad, gan.generator.stem.bias.grad

    baseline = compute_gradients()
    assert all(map(torch.equal, baseline, compute_gradients()))
    assert not all(map(torch.allclose, baseline, compute_gradients(**override)))


def test_ema_uses_spectrally_normalized_weights():
    gan = build_gan(**SMALL_SETTINGS, spectral_norm="both", ema=0)
    gan.ema.update(1)
    generator = gan.ema.copy_with_calibrated_batch_norm(LABELS, 12, 6)
    assert torch.linalg.matrix_norm(generator.stem.weight, 2).item() == pytest.approx(1, abs=0.05)
    assert not any("parametrizations" in key for key in generator.state_dict())


def record_output_shapes(network, layer_types, *inputs):
    shapes = []
    for layer in network.modules():
        if isinstance(layer, layer_types):
            layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[1:])))
    network(*inputs)
    return shapes


def test_fcgan_has_published_shapes_and_uniform_noise():
    gan, label, layer_types = build_gan((28, 28, 1), "fcgan", 10), torch.tensor([0]), (torch.nn.Conv2d, torch.nn.Linear)
    assert record_output_shapes(gan.generator, layer_types, torch.randn(1, 100), label) == [
        (1024,),
        (128, 7, 7),
        (256, 14, 14),
        (128, 28, 28),
    ]
    assert (
        gan.generator.to_image.weight.shape == (1, 128, 2, 2) and gan.discriminator.head.classifier.out_features == 11
    )
    shapes = record_output_shapes(gan.discriminator, layer_types, torch.randn(1, 1, 28, 28), label)
    assert shapes == [(32, 14, 14), (64, 14, 14), (128, 7, 7), (256, 7, 7), (1,)]
    gan.generator.condition.embedding.weight.data.fill_(1)
    noise = gan.generator.condition(torch.randn(1000, 100), label)[0].flatten().sort().values
    assert (noise - torch.linspace(-1, 1, len(noise))).abs().max() < 0.02


def test_biggan_gives_each_block_a_chunk_of_z_and_attends_at_16_px():
    gan, z, label = build_gan((32, 32, 3), "biggan", width=8, d_width=8), torch.arange(80.0).expand(2, -1), LABELS[:2]
    first, conditions = gan.generator.condition(z, label)
    assert (
        torch.equal(torch.cat([first, *(condition[:, 128:] for condition in conditions)], dim=1), z)
        and first.shape[1] == 20
    )
    assert record_output_shapes(gan.generator, SelfAttention, z, label) == [(8, 16, 16)]
    assert record_output_shapes(gan.discriminator, SelfAttention, torch.randn(2, 3, 32, 32), label) == [(8, 16, 16)]


def test_disks_have_documented_radii_and_directory_named_disks_takes_precedence(color_directory, monkeypatch):
    data = load_dataset("disks")
    radii = np.sqrt(data.images.sum(axis=(1, 2, 3)) / 255 / np.pi)
    for label, mean in enumerate(disks.MEAN_RADII):
        assert (radii[data.labels == label].mean(), radii[data.labels == label].std()) == pytest.approx(
            (mean, 0.5), abs=0.02
        )
    monkeypatch.chdir(color_directory.rename(color_directory.with_name("disks")).parent)
    assert load_dataset("disks").classes == ("blue", "red")


@given(st.integers(2, 5), st.integers(1, 9), st.integers(1, 6), st.booleans())
@settings(max_examples=25)
def test_fused_conditional_norm_matches_unfused_values_gradients_and_statistics(count, channels, side, channels_last):
    x = 3 + 2 * torch.randn(count, channels, side, side + 1)
    leaves = x.to(memory_format=torch.channels_last) if channels_last else x, *torch.randn(2, count, channels)
    weights, results = torch.randn_like(x), []
    for dtype in (torch.float32, torch.float64):  # Only the first is fused.
        norm, inputs = nn.BatchNorm2d(channels, affine=False).to(dtype), [t.to(dtype).requires_grad_() for t in leaves]
        y = apply_modulated_batch_norm(norm, *inputs)
        assert ("Modulated" in y.grad_fn.name()) == (dtype == torch.float32)
        results.append([y, *torch.autograd.grad((y * weights).sum(), inputs), norm.running_mean, norm.running_var])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


def test_fused_conditional_norm_in_bf16_is_close_to_fp32():
    leaves, weights = (3 + 2 * torch.randn(16, 8, 14, 14), *torch.randn(2, 16, 8)), torch.randn(16, 8, 14, 14)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        x, gain, bias = (leaf.clone().requires_grad_() for leaf in leaves)
        y = apply_modulated_batch_norm(nn.BatchNorm2d(8, affine=False), x.to(dtype), gain, bias)
        assert y.dtype == dtype
        results.append([y, *torch.autograd.grad((y * weights).sum(), (x, gain, bias))])
    assert all(
        (bf16_result - fp32_result).norm() < 0.02 * fp32_result.norm()
        for bf16_result, fp32_result in zip(*results, strict=True)
    )
