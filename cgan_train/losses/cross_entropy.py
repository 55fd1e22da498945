"""The original loss, in its non-saturating form (Goodfellow et al., 2014). Scores are logits."""

from torch import Tensor
from torch.nn.functional import softplus

GRADIENT_PENALTY_WEIGHT = 0.0


def compute_discriminator_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """-E[log D(real)] - E[log(1 - D(fake))]"""
    return softplus(-real_scores).mean() + softplus(fake_scores).mean()


def compute_generator_loss(fake_scores: Tensor) -> Tensor:
    """-E[log D(fake)]"""
    return softplus(-fake_scores).mean()
