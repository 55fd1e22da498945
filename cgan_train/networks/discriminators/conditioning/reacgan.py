"""The data-to-data cross-entropy on unit vectors (Kang et al., 2021), with its CIFAR-10 constants."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cgan_train.networks.discriminators.conditioning.base import Head

_EMBEDDING_DIM, _MARGIN, _TEMPERATURE = 512, 0.98, 0.5


def compute_data_to_data_loss(embeddings: Tensor, proxies: Tensor, label: Tensor) -> Tensor:
    """The mean of -log(exp(p_i) / (exp(p_i) + sum_j exp(n_ij))), over the images j of other classes.

    p_i = min(f_i . v_i - m, 0) / t and n_ij = max(f_i . f_j - (1 - m), 0) / t, for unit embeddings f and proxies v.
    """
    f, v = normalize(embeddings), normalize(proxies)
    positive = ((f * v).sum(dim=1, keepdim=True) - _MARGIN).clamp(max=0) / _TEMPERATURE
    negatives = ((f @ f.T - (1 - _MARGIN)).relu() / _TEMPERATURE).masked_fill(label[:, None] == label, -torch.inf)
    return -torch.cat([positive, negatives], dim=1).log_softmax(dim=1)[:, 0].mean()


class ReacGan(Head):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.embed, self.proxies = nn.Linear(feature_count, _EMBEDDING_DIM), nn.Embedding(class_count, _EMBEDDING_DIM)
        nn.init.xavier_uniform_(self.proxies.weight)

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        return compute_data_to_data_loss(self.embed(real_features), self.proxies(label), label)

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        return compute_data_to_data_loss(self.embed(fake_features), self.proxies(label), label)
