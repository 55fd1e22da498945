"""The ResNet generator of SNGAN-projection (Miyato and Koyama, 2018), SAGAN and BigGAN."""

from collections.abc import Iterable
from itertools import pairwise

from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.layers.attention import build_attention_layers
from cgan_train.networks.layers.blocks import ACTIVATIONS, UpBlock
from cgan_train.networks.layers.initialize import init_glorot
from cgan_train.networks.layers.stem_and_output import Stem, ToImage


class ResNet(nn.Module):
    """Takes its layers as arguments, so that importers can supply them. `attention` has one entry per block."""

    def __init__(
        self,
        condition: nn.Module,
        stem: nn.Module,
        blocks: Iterable[nn.Module],
        attention: Iterable[nn.Module],
        norm: nn.Module,
        to_image: nn.Module,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.condition, self.stem = condition, stem
        self.blocks, self.attention = nn.ModuleList(blocks), nn.ModuleList(attention)
        self.norm, self.activation, self.to_image = norm, ACTIVATIONS[activation], to_image

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        x = self.stem(x)
        for block, attention, condition in zip(self.blocks, self.attention, conditions, strict=True):
            x = attention(block(x, condition))
        return self.to_image(self.activation(self.norm(x)))


def build_resnet(architecture: Architecture) -> ResNet:
    widths = architecture.widths
    condition = CONDITIONERS[architecture.conditioning](architecture, len(widths) - 1)
    return ResNet(
        condition,
        init_glorot(Stem(condition.stem_in_features, widths[0], architecture)),
        [UpBlock(*pair, condition.build_norm) for pair in pairwise(widths)],
        build_attention_layers(architecture, widths[1:]),
        nn.BatchNorm2d(widths[-1]) if architecture.batch_norm else nn.Identity(),
        init_glorot(ToImage(architecture)),
    )
