"""Convolutions without shortcuts, which give the most training steps per second on a CPU."""

from itertools import pairwise

from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import build_attention_layers
from cgan_train.networks.layers.resampling import UpConv
from cgan_train.networks.layers.stem_and_output import Stem, ToImage


class PlainGenerator(nn.Module):
    """A stem, then (norm, ReLU, convolution) layers.

    Each stage has an upsampling convolution and a 3x3 convolution. In the last stage, which is the most expensive, the
    3x3 convolution outputs the image.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths = architecture.widths
        self.condition = CONDITIONERS[architecture.conditioning](architecture, len(widths) - 1)
        self.stem = Stem(self.condition.stem_in_features, widths[0], architecture)
        convs: list[nn.Conv2d] = []
        for in_channels, out_channels in pairwise(widths):
            convs += [UpConv(in_channels, out_channels), nn.Conv2d(out_channels, out_channels, 3, padding=1)]
        convs[-1] = ToImage(architecture)
        self.norms = nn.ModuleList(self.condition.build_norm(conv.in_channels) for conv in convs)
        self.convs = nn.ModuleList(convs)
        self.attention = build_attention_layers(architecture, widths[1:])

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        x = self.stem(x)
        for stage, condition in enumerate(conditions):
            up_index, conv_index = 2 * stage, 2 * stage + 1
            x = self.attention[stage](self.convs[up_index](self.norms[up_index](x, condition).relu_()))
            x = self.convs[conv_index](self.norms[conv_index](x, condition).relu_())
        return x
