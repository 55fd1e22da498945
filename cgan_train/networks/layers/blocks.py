"""The generator's residual blocks. Each maps (x, condition) to the next feature map."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.layers.initialize import init_glorot
from cgan_train.networks.layers.resampling import UpConv

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu_,
    "leaky_relu": partial(functional.leaky_relu_, negative_slope=0.1),
    "elu": functional.elu_,
    "gelu": functional.gelu,
}
"""These functions may modify their input in place."""
UPSAMPLINGS = ("nearest", "bilinear")


class UpBlock(nn.Module):
    """Two 3x3 convolutions, the first after upsampling, plus a 1x1 shortcut (Miyato and Koyama, 2018)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        build_norm: Callable[[int], nn.Module],
        activation: str = "relu",
        upsampling: str = "nearest",
    ) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.norm1 = build_norm(in_channels)
        self.conv1 = init_glorot(UpConv(in_channels, out_channels, mode=upsampling), residual=True)
        self.norm2 = build_norm(out_channels)
        self.conv2 = init_glorot(nn.Conv2d(out_channels, out_channels, 3, padding=1), residual=True)
        self.shortcut = init_glorot(nn.Conv2d(in_channels, out_channels, 1))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        normalized = self.norm1(x, condition)  # Without a norm layer, this is x itself.
        residual = self.conv1(self.activation(normalized.clone() if normalized is x else normalized))
        residual = self.conv2(self.activation(self.norm2(residual, condition)))
        return residual.add_(self.conv1.upsample(self.shortcut(x)))


class Bottleneck(nn.Module):
    """BigGAN-deep's block: 1x1 to a quarter of the width, two 3x3, and 1x1. The shortcut drops extra channels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        build_norm: Callable[[int], nn.Module],
        activation: str,
        upsampling: str | None,
    ) -> None:
        super().__init__()
        self.activation, self.out_channels, mid_channels = ACTIVATIONS[activation], out_channels, in_channels // 4
        conv2 = (
            UpConv(mid_channels, mid_channels, mode=upsampling)
            if upsampling
            else nn.Conv2d(mid_channels, mid_channels, 3, padding=1)
        )
        conv3 = nn.Conv2d(mid_channels, mid_channels, 3, padding=1)
        self.convs = nn.ModuleList(
            [nn.Conv2d(in_channels, mid_channels, 1), conv2, conv3, nn.Conv2d(mid_channels, out_channels, 1)]
        )
        self.norms = nn.ModuleList(map(build_norm, (in_channels, mid_channels, mid_channels, mid_channels)))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        residual, shortcut = x, x if x.shape[1] == self.out_channels else x[:, : self.out_channels]
        for norm, conv in zip(self.norms, self.convs, strict=True):
            residual = conv(self.activation(norm(residual, condition)))
        return residual + (self.convs[1].upsample(shortcut) if isinstance(self.convs[1], UpConv) else shortcut)
