"""Transposed convolutions, the last of which outputs the image (Radford, Metz and Chintala, 2016)."""

from itertools import pairwise

from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import build_attention_layers
from cgan_train.networks.layers.stem_and_output import Stem, crop_and_tanh


class DcganGenerator(nn.Module):
    """No feature map has the image's resolution, so each of the architecture's widths is used one level lower."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape, widths = architecture.shape, architecture.widths[1:]
        self.condition = CONDITIONERS[architecture.conditioning](architecture, len(widths))
        self.stem = Stem(self.condition.stem_in_features, widths[0], architecture)
        self.norms = nn.ModuleList(map(self.condition.build_norm, widths))
        self.convs = nn.ModuleList(nn.ConvTranspose2d(*pair, 4, 2, 1) for pair in pairwise([*widths, self.shape[2]]))
        self.attention = build_attention_layers(architecture, widths[1:]).append(nn.Identity())

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        x = self.stem(x)
        for norm, conv, attention, condition in zip(self.norms, self.convs, self.attention, conditions, strict=True):
            x = attention(conv(norm(x, condition).relu_()))
        return crop_and_tanh(x, self.shape)
