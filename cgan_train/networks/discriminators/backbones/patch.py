"""PatchGAN (Isola et al., 2017): one score per overlapping patch instead of one per image."""

from collections.abc import Sequence

from torch import nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones import plain
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage, make_leaky_relu_builder


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    """Return two stride-2 stages (three above 64 px) and two 3x3 convolutions, for patches of 26 (54) px."""
    stages = list(plain.build_backbone(shape, widths[: 2 if max(shape[:2]) <= 64 else 3], negative_slope).stages)
    out_channels, size = stages[-1].channels, stages[-1].size
    return Backbone(
        [
            *stages,
            *[Stage(make_leaky_relu_builder(nn.Conv2d, negative_slope, out_channels, 3, 1, 1), out_channels, size)] * 2,
        ],
        scores_patches=True,
    )
