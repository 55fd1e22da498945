"""3x3 convolutions whose stride alternates between 2 and 1 and whose width doubles, as in AC-GAN and FC-GAN."""

from collections.abc import Sequence

from torch import nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage, make_leaky_relu_builder

_MAX_GROWTH = 32


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    """Return one pair of convolutions per upsampling of the generator."""
    (height, width, _), stages = shape, []
    for index in range(2 * (len(widths) - 1)):
        out_channels, stride = widths[0] * min(2**index, _MAX_GROWTH), 2 - index % 2
        height, width = -(-height // stride), -(-width // stride)
        stages.append(
            Stage(
                make_leaky_relu_builder(nn.Conv2d, negative_slope, out_channels, 3, stride, 1),
                out_channels,
                (height, width),
            )
        )
    return Backbone(stages)
