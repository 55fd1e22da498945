"""A classifier with output 2y for real images of class y and 2y + 1 for its fakes (Hou et al., 2022)."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cgan_train.networks.discriminators.conditioning.base import Head


class AdcGan(Head):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.classifier = nn.Linear(feature_count, 2 * class_count)

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(real), 2y) + CE(C(fake), 2y + 1)"""
        return cross_entropy(self.classifier(real_features), 2 * label) + cross_entropy(
            self.classifier(fake_features), 2 * label + 1
        )

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(fake), 2y) - CE(C(fake), 2y + 1)"""
        logits = self.classifier(fake_features)
        return cross_entropy(logits, 2 * label) - cross_entropy(logits, 2 * label + 1)
