"""The generator of FC-GAN's Table 1 (Li, Wang and Qi, 2018)."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import build_attention_layers
from cgan_train.networks.layers.resampling import UpConv
from cgan_train.networks.layers.stem_and_output import Stem, crop_and_tanh


class FcganGenerator(nn.Module):
    """Two fully connected layers, a 5x5 convolution after each 2x upsampling, and a 2x2 output convolution.

    The first feature map has as many channels as the last, and the hidden layer eight times as many features.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape, widths = architecture.shape, architecture.widths[1:]
        self.condition = CONDITIONERS[architecture.conditioning](architecture, len(widths))
        self.hidden = nn.Linear(self.condition.stem_in_features, 8 * widths[-1])
        self.stem = Stem(8 * widths[-1], widths[-1], architecture)
        self.convs = nn.ModuleList(UpConv(*pair, kernel_size=5) for pair in pairwise([widths[-1], *widths]))
        self.norms = nn.ModuleList(map(self.condition.build_norm, widths))
        self.attention = build_attention_layers(architecture, widths)
        self.to_image = nn.Conv2d(widths[-1], self.shape[2], 2)

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        x = self.stem(self.hidden(x).relu_()).relu_()
        for conv, norm, attention, condition in zip(self.convs, self.norms, self.attention, conditions, strict=True):
            x = attention(norm(conv(x), condition).relu_())
        # The 2x2 kernel is applied as a 3x3 kernel whose first row and column are zero.
        kernel = functional.pad(self.to_image.weight, (1, 0, 1, 0))
        return crop_and_tanh(functional.conv2d(x, kernel, self.to_image.bias, padding=1), self.shape)
