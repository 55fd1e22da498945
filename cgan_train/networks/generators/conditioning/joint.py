"""As in BigGAN-deep (Brock, Donahue and Simonyan, 2019), the stem and every norm take z and a label embedding."""

import torch
from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.conditional_norm import ProjectedBatchNorm


class JointConditioner(Conditioner):
    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.embedding = nn.Embedding(architecture.classes, architecture.z_dim)
        self.stem_in_features *= 2

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        z_and_embedding = torch.cat([z, self.embedding(label)], dim=1)
        return z_and_embedding, [z_and_embedding] * self.stage_count

    def build_norm(self, channels: int) -> nn.Module:
        return ProjectedBatchNorm(channels, self.stem_in_features)
