"""Like `plain`, but the last 2x upsampling is a pixel shuffle (Shi et al., 2016)."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import build_attention_layers
from cgan_train.networks.layers.resampling import UpConv
from cgan_train.networks.layers.stem_and_output import Stem, crop_and_tanh

_OUTPUT_GAIN = 1.1  # tanh alone reaches black and white only in the limit.


class ShuffleGenerator(nn.Module):
    """A stem, then two (norm, ReLU, convolution) layers per upsampling. The last outputs 2x2 pixels per position.

    No layer runs at the image's resolution, so the last of the architecture's widths is unused.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape, widths = architecture.shape, architecture.widths[:-1]
        self.condition = CONDITIONERS[architecture.conditioning](architecture, len(widths))
        self.stem = Stem(self.condition.stem_in_features, widths[0], architecture)
        convs: list[nn.Conv2d] = []
        for in_channels, out_channels in pairwise(widths):
            convs += [UpConv(in_channels, out_channels), nn.Conv2d(out_channels, out_channels, 3, padding=1)]
        convs.append(nn.Conv2d(widths[-1], 4 * self.shape[2], 3, padding=1))
        self.norms = nn.ModuleList(self.condition.build_norm(conv.in_channels) for conv in convs)
        self.convs = nn.ModuleList(convs)
        self.attention = build_attention_layers(architecture, widths[1:])

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        x = self.stem(x)

        def apply_layer(index: int, x: Tensor) -> Tensor:
            return self.convs[index](self.norms[index](x, conditions[index // 2]).relu_())

        for stage, attention in enumerate(self.attention):
            x = apply_layer(2 * stage + 1, attention(apply_layer(2 * stage, x)))
        x = functional.pixel_shuffle(apply_layer(len(self.convs) - 1, x).float(), 2)
        return (_OUTPUT_GAIN * crop_and_tanh(x, self.shape)).clamp(-1, 1)
