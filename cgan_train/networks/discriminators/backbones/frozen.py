"""Small networks on the feature maps of a frozen pretrained network, as in Projected GAN (Sauer et al., 2021)."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones import plain
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage, make_leaky_relu_builder
from cgan_train.networks.pretrained_resnet import STAGE_CHANNELS, STAGE_STRIDES

_PROJECTION_CHANNELS, _OUTPUT_CHANNELS = 64, 96


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    """Return one branch per feature map, beside stages that read the pixels, which judge color and fine texture."""
    make_builder = partial(make_leaky_relu_builder, nn.Conv2d, negative_slope)

    def get_size(stride: int) -> tuple[int, int]:
        return -(-shape[0] // stride), -(-shape[1] // stride)

    def build_branch(stride: int) -> Backbone:
        projection = Stage(make_builder(_PROJECTION_CHANNELS, 1), _PROJECTION_CHANNELS, get_size(stride))
        output = Stage(make_builder(_OUTPUT_CHANNELS, 3, 2, 1), _OUTPUT_CHANNELS, get_size(2 * stride))
        return Backbone([projection, output], scores_patches=True)

    branches = [
        ((*get_size(stride), channels), build_branch(stride))
        for stride, channels in zip(STAGE_STRIDES, STAGE_CHANNELS, strict=True)
    ]
    pixel_stages = plain.build_backbone(shape, (widths[0] // 2 or 1, *widths[:2]), negative_slope).stages
    return Backbone(pixel_stages, scores_patches=True, feature_branches=branches)
