"""Multiplies z by a label embedding, as in FC-GAN (Li, Wang and Qi, 2018)."""

from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner


class ProductConditioner(Conditioner):
    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.embedding = nn.Embedding(architecture.classes, architecture.z_dim)

    def compute_stem_input(self, z: Tensor, label: Tensor) -> Tensor:
        return z * self.embedding(label)
