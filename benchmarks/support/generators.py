"""The generators that the benchmarks time, as ordinary PyTorch modules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from cgan_data.conditions import ImageCondition, MaskCondition
from cgan_export import export
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.networks.generators import GENERATORS
from cgan_train.storage.checkpoint import Checkpoint
from tests.support import foreign
from tests.support.paths import ROOT

BUNDLED_CHECKPOINT = ROOT / "examples/fashion-mnist.pt"
Z_DIM, CLASS_COUNT = 128, 10
REFERENCE_WIDTHS = {
    "sngan-32": (256, 256, 256, 256),
    "narrow-32": (64, 64, 64, 64),
    "sngan-128": (1024, 1024, 512, 256, 128, 64),
}


class ConditionalNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False, momentum=None)
        self.gain, self.bias = nn.Embedding(CLASS_COUNT, channels), nn.Embedding(CLASS_COUNT, channels)
        nn.init.normal_(self.gain.weight, 1, 0.3)
        nn.init.normal_(self.bias.weight, 0, 0.3)

    def forward(self, x, label):
        return self.norm(x) * self.gain(label)[:, :, None, None] + self.bias(label)[:, :, None, None]


class Block(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.norm1, self.conv1 = ConditionalNorm(in_channels), nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm2, self.conv2 = ConditionalNorm(out_channels), nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x, label):
        h = self.conv1(functional.interpolate(self.norm1(x, label).relu(), scale_factor=2))
        h = self.conv2(self.norm2(h, label).relu())
        return h + self.shortcut(functional.interpolate(x, scale_factor=2))


class Generator(nn.Module):
    """The ResNet generator of SNGAN-projection."""

    def __init__(self, widths):
        super().__init__()
        self.stem = nn.Linear(Z_DIM, widths[0] * 16)
        self.blocks = nn.ModuleList(Block(*pair) for pair in pairwise(widths))
        self.norm = nn.BatchNorm2d(widths[-1], momentum=None)
        self.head = nn.Conv2d(widths[-1], 3, 3, padding=1)

    def forward(self, z, label):
        x = self.stem(z).view(z.shape[0], -1, 4, 4)
        for block in self.blocks:
            x = block(x, label)
        return self.head(self.norm(x).relu()).tanh()


class Dcgan(nn.Module):
    """A 64 px DCGAN that concatenates a label embedding with `z`."""

    def __init__(self, widths=(512, 256, 128, 64)):
        super().__init__()
        self.embedding, layers = (
            nn.Embedding(CLASS_COUNT, 50),
            [nn.ConvTranspose2d(Z_DIM + 50, widths[0], 4, bias=False)],
        )
        for in_channels, out_channels in pairwise([*widths, 3]):
            upsample = nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False)
            layers += [nn.BatchNorm2d(in_channels, momentum=None), nn.ReLU(), upsample]
        self.layers = nn.Sequential(*layers)

    def forward(self, z, label):
        return self.layers(torch.cat([z, self.embedding(label)], dim=1)[:, :, None, None]).tanh()


def make_labels(count, class_count=CLASS_COUNT):
    """Return `count` labels. The prime stride spreads consecutive labels over the classes."""
    return np.arange(count) * 7919 % class_count


@dataclass(frozen=True)
class GeneratorSpec:
    """How to build, feed and export one benchmark generator."""

    make_module: Callable[[], nn.Module]
    batch_sizes: tuple[int, ...]
    """The batch sizes that each peer tries."""
    z_dim: int = Z_DIM
    make_conditions: Callable[[int], np.ndarray] = make_labels
    save_checkpoint: Callable[[nn.Module, Path], object] | None = None
    """If set, cgan exports the checkpoint that this writes instead of the module."""
    truncation: float | None = None
    class_count: int = CLASS_COUNT

    @torch.no_grad()
    def build(self):
        """Return the module in eval mode. An untrained one has seeded weights and calibrated batch-norm statistics."""
        torch.manual_seed(0)
        generator = self.make_module()
        for _ in range(2 * generator.training):
            generator(torch.randn(CLASS_COUNT, self.z_dim), torch.from_numpy(self.make_conditions(CLASS_COUNT)))
        return generator.eval().requires_grad_(False)

    def make_inputs(self, count):
        return np.random.default_rng(0).standard_normal((count, self.z_dim), np.float32), self.make_conditions(count)

    def export(self, generator, path, **options):
        if self.save_checkpoint is None:
            return export(generator, path, z_dim=self.z_dim, classes=self.class_count, **options)
        self.save_checkpoint(generator, path.with_suffix(".pt"))
        return export(path.with_suffix(".pt"), path, truncation=self.truncation, **options)


def make_preset_spec(name, side, condition):
    """Return the spec of the generator of preset `name`, at the width of its paper."""
    shape = (side, side, 3)
    architecture = resolve_config(read_preset(name, {"width": 64}), shape).build_architecture(shape, 0, condition)

    def save_checkpoint(generator, path):
        Checkpoint(generator=generator, architecture=architecture, classes=(), fingerprint="", run={}).save(path)

    return GeneratorSpec(
        partial(GENERATORS[architecture.body], architecture),
        (1, 4),
        architecture.z_dim,
        condition.make_dummy_inputs,
        save_checkpoint,
    )


def make_untuned_spec(widths, base_size, class_count, batch_sizes):
    """Return the spec of a ResNet whose sizes played no part in tuning the export."""
    make_module = partial(foreign.BigGan, widths, Z_DIM, class_count, bottom=base_size)
    make_conditions = partial(make_labels, class_count=class_count)
    return GeneratorSpec(make_module, batch_sizes, make_conditions=make_conditions, class_count=class_count)


_BIGGAN_DEEP_128_LAYERS = [layer for a, b in pairwise((16, 16, 8, 4, 2, 1)) for layer in ((False, a, a), (True, a, b))]
_make_biggan = partial(foreign.BigGan, classes=CLASS_COUNT, shared=128, hierarchical=True)
GENERATOR_SPECS = {
    "sngan-32": GeneratorSpec(partial(Generator, REFERENCE_WIDTHS["sngan-32"]), (1, 4, 16)),
    "narrow-32": GeneratorSpec(partial(Generator, REFERENCE_WIDTHS["narrow-32"]), (1, 4, 16, 64)),
    "sngan-128": GeneratorSpec(partial(Generator, REFERENCE_WIDTHS["sngan-128"]), (1, 2, 8)),
    "bundled-28": GeneratorSpec(lambda: Checkpoint.load(BUNDLED_CHECKPOINT).generator, (1, 16, 64), z_dim=32),
    "thin-48": make_untuned_spec((48,) * 4, 6, 2, (1, 4, 16)),
    "wide-64": make_untuned_spec((512, 512, 256, 128, 64), 4, 1000, (1, 8)),
    "biggan-32": GeneratorSpec(
        partial(_make_biggan, (384,) * 4, 80, attention=[1], eps=1e-4),
        (1, 8),
        z_dim=80,
        save_checkpoint=lambda network, path: torch.save(foreign.convert_to_studiogan(network), path),
    ),
    "biggan-128": GeneratorSpec(
        partial(_make_biggan, (1536, 1536, 768, 384, 192, 96), 120, attention=[3]),
        (1, 4),
        z_dim=120,
        save_checkpoint=lambda network, path: torch.save(foreign.convert_to_biggan_pytorch(network), path),
    ),
    "biggan-deep-128": GeneratorSpec(
        partial(foreign.BigGanDeep, _BIGGAN_DEEP_128_LAYERS, 128, Z_DIM, CLASS_COUNT, 8),
        (1, 4),
        save_checkpoint=lambda network, path: torch.save(
            foreign.convert_to_pretrained_biggan(network, path.parent), path
        ),
        truncation=0.4,
    ),
    "mimicry-32": GeneratorSpec(
        partial(foreign.BigGan, (256,) * 4, Z_DIM, CLASS_COUNT, upsampling="bilinear"),
        (1, 8),
        save_checkpoint=lambda network, path: torch.save(foreign.convert_to_mimicry(network), path),
    ),
    "dcgan-64": GeneratorSpec(Dcgan, (1, 8, 32)),
    "pix2pix-256": make_preset_spec("pix2pix", 256, ImageCondition(shape=(256, 256, 3))),
    "spade-128": make_preset_spec("spade", 128, MaskCondition(shape=(128, 128), values=tuple(range(35)))),
}
