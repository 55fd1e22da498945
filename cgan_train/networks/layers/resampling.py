"""Convolutions that change the resolution, computed with 4 multiplications per pixel instead of 9."""

from torch import Tensor, nn
from torch.nn import functional


def _convolve_with_box(kernel: Tensor) -> Tensor:
    """Convolve `kernel` with a 2x2 box of ones, which adds 1 to its height and width."""
    return functional.avg_pool2d(functional.pad(kernel, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)


class UpConv(nn.Conv2d):
    """2x upsampling, then a convolution.

    With nearest upsampling, training runs the equivalent transposed convolution. Eval mode keeps the two separate
    operators, which is the pattern that the exporter's rewrites match.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, mode: str = "nearest") -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
        self.mode = mode

    def upsample(self, x: Tensor) -> Tensor:
        return functional.interpolate(x, scale_factor=2.0, mode=self.mode)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.mode != "nearest":
            return super().forward(self.upsample(x))
        kernel = _convolve_with_box(self.weight).flip(2, 3).transpose(0, 1)
        return functional.conv_transpose2d(x, kernel, self.bias, stride=2, padding=self.kernel_size[0] // 2)


class DownConv(nn.Conv2d):
    """A 3x3 convolution and 2x2 average pooling, computed as the equivalent 4x4 convolution with stride 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, _convolve_with_box(self.weight) / 4, self.bias, stride=2, padding=1)
