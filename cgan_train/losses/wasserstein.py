"""The Wasserstein loss with a gradient penalty (Gulrajani et al., 2017)."""

from torch import Tensor

GRADIENT_PENALTY_WEIGHT = 10.0


def compute_discriminator_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """E[D(fake)] - E[D(real)]"""
    return fake_scores.mean() - real_scores.mean()


def compute_generator_loss(fake_scores: Tensor) -> Tensor:
    """-E[D(fake)]"""
    return -fake_scores.mean()
