"""The generator's first and last layers."""

import math

import torch
from torch import Tensor, nn

from cgan_data.images.transforms import Shape
from cgan_train.networks.architecture import Architecture


class Stem(nn.Linear):
    """Maps [N, in_features] to the first feature map, [N, channels, *stem_size]."""

    def __init__(self, in_features: int, channels: int, architecture: Architecture) -> None:
        self.output_shape = (channels, *architecture.stem_size)
        super().__init__(in_features, math.prod(self.output_shape))

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x).unflatten(1, self.output_shape)
        return x.contiguous(memory_format=torch.channels_last) if self.training else x


def crop_and_tanh(x: Tensor, shape: Shape) -> Tensor:
    """Crop `x` to the height and width of `shape`, and apply tanh."""
    return (x if x.shape[2:] == shape[:2] else x[:, :, : shape[0], : shape[1]]).tanh()


class ToImage(nn.Conv2d):
    """A 3x3 convolution from the last feature map to the image."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.widths[-1], architecture.shape[2], 3, padding=1)
        self.shape = architecture.shape

    def forward(self, x: Tensor) -> Tensor:
        return crop_and_tanh(super().forward(x), self.shape)
