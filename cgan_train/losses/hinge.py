"""The hinge loss (Lim and Ye, 2017)."""

from torch import Tensor

GRADIENT_PENALTY_WEIGHT = 0.0


def compute_discriminator_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """E[max(0, 1 - D(real))] + E[max(0, 1 + D(fake))]"""
    return (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()


def compute_generator_loss(fake_scores: Tensor) -> Tensor:
    """-E[D(fake)]"""
    return -fake_scores.mean()
