"""BigGAN's shared embedding and hierarchical noise (Brock, Donahue and Simonyan, 2019)."""

import torch
from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.conditional_norm import ProjectedBatchNorm


class SharedEmbeddingConditioner(Conditioner):
    """Each stage's norms take the shared embedding and an equal chunk of z. The stem takes the rest of z."""

    def __init__(self, architecture: Architecture, stage_count: int, embedding_dim: int = 128) -> None:
        super().__init__(architecture, stage_count)
        self.embedding = nn.Embedding(architecture.classes, embedding_dim)
        self.chunk_size = architecture.z_dim // (stage_count + 1)
        self.stem_in_features -= stage_count * self.chunk_size

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        stem_input, *chunks = z.split([self.stem_in_features, *[self.chunk_size] * self.stage_count], dim=1)
        embedding = self.embedding(label)
        return stem_input, [torch.cat([embedding, chunk], dim=1) for chunk in chunks]

    def build_norm(self, channels: int) -> nn.Module:
        return ProjectedBatchNorm(channels, self.embedding.embedding_dim + self.chunk_size)
