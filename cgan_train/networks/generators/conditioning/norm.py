"""Conditional batch norm in every layer, with a gain and a bias for each class."""

import torch
from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.conditional_norm import ConditionalBatchNorm

_EMBEDDING_DIM = 16


class NormConditioner(Conditioner):
    def build_norm(self, channels: int) -> nn.Module:
        return ConditionalBatchNorm(channels, self.architecture.classes)


class EmbeddingAndNormConditioner(NormConditioner):
    """Also concatenates a label embedding to z, so that the class affects the layout from the first layer on."""

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.embedding = nn.Embedding(architecture.classes, _EMBEDDING_DIM)
        self.stem_in_features += _EMBEDDING_DIM

    def compute_stem_input(self, z: Tensor, label: Tensor) -> Tensor:
        return torch.cat([z, self.embedding(label)], dim=1)
