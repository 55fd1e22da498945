"""The ResNet discriminator of SNGAN-projection (Miyato and Koyama, 2018)."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones.base import Backbone, Stage
from cgan_train.networks.layers.initialize import init_glorot
from cgan_train.networks.layers.resampling import DownConv


class DownBlock(nn.Module):
    """ReLU, 3x3, ReLU, 3x3 and optional pooling, plus a shortcut. The first block omits the ReLU on the pixels."""

    def __init__(self, in_channels: int, out_channels: int, *, downsamples: bool, is_first: bool) -> None:
        super().__init__()
        self.downsamples, self.is_first = downsamples, is_first
        self.conv1 = init_glorot(nn.Conv2d(in_channels, out_channels, 3, padding=1), residual=True)
        conv2 = (
            DownConv(out_channels, out_channels) if downsamples else nn.Conv2d(out_channels, out_channels, 3, padding=1)
        )
        self.conv2 = init_glorot(conv2, residual=True)
        self.shortcut = (
            init_glorot(nn.Conv2d(in_channels, out_channels, 1))
            if downsamples or in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv2(self.conv1(x if self.is_first else x.relu()).relu_())
        return residual.add_(self.shortcut(functional.avg_pool2d(x, 2) if self.downsamples else x))


def build_backbone(shape: Shape, widths: Sequence[int], negative_slope: float) -> Backbone:
    """Return one block per element of `widths`.

    As published, images of up to 32 px are downsampled twice, and larger ones by every block but the last.
    """
    (height, width, _), stages = shape, []
    downsampling_count = 2 if max(height, width) <= 32 else len(widths) - 1
    for index, out_channels in enumerate(widths):
        if downsamples := index < downsampling_count and min(height, width) >= 2:
            height, width = height // 2, width // 2
        stages.append(
            Stage(
                partial(DownBlock, out_channels=out_channels, downsamples=downsamples, is_first=index == 0),
                out_channels,
                (height, width),
            )
        )
    return Backbone(stages, uses_sum_pooling=True)
