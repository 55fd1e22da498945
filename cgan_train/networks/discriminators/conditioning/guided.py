"""Projection plus a classifier, which penalizes the generator only while fakes are misclassified more than reals."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cgan_data.conditions import LabelCondition
from cgan_train.networks.discriminators.conditioning.projection import Projection


class Guided(Projection):
    """An image's margin violation is its largest logit minus its label's logit: 0 if it is classified correctly.

    Unlike AC-GAN's loss, this does not reward images that are easier to classify than real ones, so the classes keep
    most of their overlap.
    """

    condition_types, has_class_loss = (LabelCondition,), True

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.classifier = nn.Linear(feature_count, class_count)
        self._real_violation: Tensor | float = 0.0

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        """CE(C(real), y). This also stores the real images' mean violation for the generator's next update."""
        logits = self.classifier(real_features)
        self._real_violation = _compute_margin_violation(logits.detach(), label)
        return cross_entropy(logits, label)

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        """max(0, E[violation(fake)] - E[violation(real)])"""
        return (_compute_margin_violation(self.classifier(fake_features), label) - self._real_violation).relu()


def _compute_margin_violation(logits: Tensor, label: Tensor) -> Tensor:
    return (logits.amax(dim=1) - logits.gather(1, label[:, None])[:, 0]).mean()
