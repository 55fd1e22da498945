"""DCGAN's strided convolutions, down to about 4x4, without batch norm."""

from collections.abc import Sequence

from torch import nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage, make_leaky_relu_builder


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    """Each stage halves the resolution, rounding up."""
    (height, width, _), stages = shape, []
    for out_channels in widths:
        if max(height, width) <= 4:
            break
        build = make_leaky_relu_builder(nn.Conv2d, negative_slope, out_channels, (4 - height % 2, 4 - width % 2), 2, 1)
        height, width = -(-height // 2), -(-width // 2)
        stages.append(Stage(build, out_channels, (height, width)))
    return Backbone(stages)
