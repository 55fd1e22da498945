"""pix2pix's U-Net (Isola et al., 2017)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.stem_and_output import crop_and_tanh

_DROPOUT_STAGE_COUNT = 3


class UNet(nn.Module):
    """4x4 convolutions downsample the input and transposed ones upsample it, with a skip connection per level.

    The paper keeps dropout and single-image batch statistics active during sampling. Here they are replaced by instance
    norm and by channel dropout that the signs of z select, so training and sampling compute the same deterministic
    function of z and the input image.
    """

    takes_feature_map = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape, widths = architecture.shape, architecture.widths[:0:-1]
        self.condition = CONDITIONERS[architecture.conditioning](architecture, len(widths))
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for level, (outer_channels, inner_channels) in enumerate(pairwise([self.condition.stem_in_features, *widths])):
            is_innermost = level == len(widths) - 1
            self.downs.append(_build_conv(nn.Conv2d, outer_channels, inner_channels, level > 0 and not is_innermost))
            out_channels = outer_channels if level else self.shape[2]
            self.ups.insert(
                0, _build_conv(nn.ConvTranspose2d, inner_channels * (2 - is_innermost), out_channels, level > 0)
            )

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, noises = self.condition(z, label)
        skips: list[Tensor] = []
        for down in self.downs:
            skips.append(x := down(functional.leaky_relu(x, 0.2) if skips else x))
        z_offset, x = 0, skips.pop().relu()
        for stage, (up, noise) in enumerate(zip(self.ups[:-1], noises, strict=False)):
            x = up(x)
            if stage < min(_DROPOUT_STAGE_COUNT, len(self.ups) - 2):
                z_indices = torch.arange(z_offset, z_offset := z_offset + x.shape[1], device=z.device) % noise.shape[1]
                x = x * (2.0 * (noise.index_select(1, z_indices) > 0))[:, :, None, None]
            x = torch.cat([x.relu(), skips.pop().relu()], dim=1)
        return crop_and_tanh(self.ups[-1](x), self.shape)


def _build_conv(
    conv_type: type[nn.Conv2d | nn.ConvTranspose2d], in_channels: int, out_channels: int, has_norm: bool
) -> nn.Module:
    conv = conv_type(in_channels, out_channels, 4, 2, 1, bias=not has_norm)
    return nn.Sequential(conv, nn.InstanceNorm2d(out_channels, affine=True)) if has_norm else conv
