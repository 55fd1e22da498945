"""A generator that adds detail to a thumbnail, which is a fixed linear function of the image's code."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.mixture import LAYOUT_DIM, PRIOR_Z_DIM, MixtureConditioner
from cgan_train.networks.layers.resampling import UpConv
from cgan_train.networks.layers.stem_and_output import Stem

_THUMBNAIL_LEVEL, _NOISE_CHANNELS = 2, 4
_THUMBNAIL_INIT_SCALE, _DETAIL_INIT_SCALE = 3.0, 0.3


def get_thumbnail_geometry(architecture: Architecture) -> tuple[int, int, int]:
    """Return the thumbnail's height and width, and the factor by which the last feature map is larger."""
    upsampling_count = len(architecture.widths) - 1
    level, (height, width) = min(_THUMBNAIL_LEVEL, upsampling_count), architecture.stem_size
    return height << level, width << level, 1 << (upsampling_count - level)


class PhotoGenerator(nn.Module):
    """image = bilinear_upsample(thumbnail) + detail, so the colors and the layout are right from the first step.

    The code feeds the stem and modulates every norm. The thumbnail and a noise map are added to the feature map of
    their size. Training mode does not clamp the image, because a clamped pixel has no gradient.
    """

    takes_code = True
    thumbnail_mean: Tensor
    thumbnail_basis: Tensor
    noise_basis: Tensor
    row_interpolation: Tensor
    column_interpolation: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape, (height, width, factor) = architecture.shape, get_thumbnail_geometry(architecture)
        channels, widths = self.shape[2], (architecture.widths[1], *architecture.widths[1:])
        self.condition = MixtureConditioner(architecture, len(widths))
        self.stem = Stem(self.condition.stem_in_features, widths[0], architecture)
        convs: list[nn.Conv2d] = []
        for in_channels, out_channels in pairwise(widths):
            convs += [UpConv(in_channels, out_channels), nn.Conv2d(out_channels, out_channels, 3, padding=1)]
        convs[-1] = nn.Conv2d(widths[-1], channels, 3, padding=1)
        self.norms = nn.ModuleList(self.condition.build_norm(conv.in_channels) for conv in convs)
        self.convs = nn.ModuleList(convs)

        level = min(_THUMBNAIL_LEVEL, len(widths) - 1)
        self._thumbnail_size, self._input_index = (height, width), 2 * (level - 1)
        self.fine_input = nn.Conv2d(channels + _NOISE_CHANNELS, widths[level], 3, padding=1)
        self.coarse_input = nn.Conv2d(channels, widths[1], 4, 2, 1) if level > 1 else None
        with torch.no_grad():
            convs[-1].weight.mul_(_DETAIL_INIT_SCALE)
            self.fine_input.weight[:, :channels] *= _THUMBNAIL_INIT_SCALE
            self.fine_input.weight[:, channels:] *= _DETAIL_INIT_SCALE
            if self.coarse_input:
                self.coarse_input.weight.mul_(_THUMBNAIL_INIT_SCALE)

        noise_dim, pixel_count = architecture.z_dim - PRIOR_Z_DIM, height * width
        self.register_buffer("thumbnail_mean", torch.zeros(channels * pixel_count))
        self.register_buffer("thumbnail_basis", torch.zeros(LAYOUT_DIM, channels * pixel_count))
        self.register_buffer(
            "noise_basis", torch.randn(noise_dim, _NOISE_CHANNELS * pixel_count) / math.sqrt(noise_dim)
        )
        self.register_buffer("row_interpolation", _make_interpolation(height, factor, self.shape[0]).T.contiguous())
        self.register_buffer("column_interpolation", _make_interpolation(width, factor, self.shape[1]))

    def forward(self, z: Tensor, label: Tensor, code: Tensor | None = None) -> Tensor:
        """`code` [N, CODE_DIM] replaces the code that z and `label` would give."""
        code = self.condition(z, label)[0] if code is None else code
        thumbnail = torch.addmm(self.thumbnail_mean, code[:, :LAYOUT_DIM], self.thumbnail_basis)
        thumbnail = thumbnail.unflatten(1, (-1, *self._thumbnail_size))
        noise = (z[:, PRIOR_Z_DIM:] @ self.noise_basis).unflatten(1, (-1, *self._thumbnail_size))
        x, style = self.stem(code), self.condition.style(code)
        for index, (norm, conv) in enumerate(zip(self.norms, self.convs, strict=True)):
            x = conv(norm(x, style).relu_())
            if index == self._input_index:
                x = x + self.fine_input(self._convert_layout(torch.cat([thumbnail, noise], dim=1)))
            elif index == 0 and self.coarse_input:
                x = x + self.coarse_input(self._convert_layout(thumbnail))
        detail = x if x.shape[2:] == self.shape[:2] else x[:, :, : self.shape[0], : self.shape[1]]
        image = detail.float() + self.row_interpolation @ (thumbnail @ self.column_interpolation)
        return image if self.training else image.clamp(-1, 1)

    def _convert_layout(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.training else x


def _make_interpolation(length: int, factor: int, cropped_length: int) -> Tensor:
    """Return the matrix [length, cropped_length] of linear upsampling by `factor`, followed by cropping."""
    matrix = functional.interpolate(torch.eye(length)[None], length * factor, mode="linear")[0]
    return matrix[:, :cropped_length].contiguous()
