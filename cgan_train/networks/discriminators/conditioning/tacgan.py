"""A classifier for real images and a twin for fakes, whose loss the generator maximizes (Gong et al., 2019)."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cgan_train.networks.discriminators.conditioning.base import Head


class TacGan(Head):
    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.classifier, self.twin = nn.Linear(feature_count, class_count), nn.Linear(feature_count, class_count)

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(real), y) + CE(C'(fake), y)"""
        return cross_entropy(self.classifier(real_features), label) + cross_entropy(self.twin(fake_features), label)

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(fake), y) - CE(C'(fake), y)"""
        return cross_entropy(self.classifier(fake_features), label) - cross_entropy(self.twin(fake_features), label)
