"""An auxiliary classifier (Odena, Olah and Shlens, 2017, equations 2 and 3). CE is cross-entropy."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cgan_train.networks.discriminators.conditioning.base import Head


class AcGan(Head):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.classifier = nn.Linear(feature_count, class_count)

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(real), y) + CE(C(fake), y)"""
        return cross_entropy(self.classifier(real_features), label) + cross_entropy(
            self.classifier(fake_features), label
        )

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(fake), y)"""
        return cross_entropy(self.classifier(fake_features), label)
