"""Two fully connected hidden layers."""

from collections.abc import Sequence

from torch import nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage, make_leaky_relu_builder


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    return Backbone([Stage(make_leaky_relu_builder(nn.Linear, negative_slope, widths[0]), widths[0], None)] * 2)
