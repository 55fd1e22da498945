"""A classifier with one more class, K, for every fake (Li, Wang and Qi, 2018, section 2.3). CE is cross-entropy."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cgan_train.networks.discriminators.conditioning.base import Head


class FcGan(Head):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.classifier = nn.Linear(feature_count, class_count + 1)

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(real), y) + CE(C(fake), K), as the paper's text has it. The last term of its equation 2 differs."""
        fake_class = torch.full_like(label, self.classifier.out_features - 1)
        return cross_entropy(self.classifier(real_features), label) + cross_entropy(
            self.classifier(fake_features), fake_class
        )

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(fake), y)"""
        return cross_entropy(self.classifier(fake_features), label)
