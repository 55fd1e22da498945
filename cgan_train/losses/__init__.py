"""Adversarial losses. Each module has `compute_discriminator_loss` and `compute_generator_loss`, on scores [N].

Its `GRADIENT_PENALTY_WEIGHT` is the weight of the gradient penalty that the loss requires.
"""

from typing import NamedTuple

from cgan_train.losses import cross_entropy, hinge, wasserstein

LOSSES = {"hinge": hinge, "cross_entropy": cross_entropy, "wasserstein": wasserstein}


class StepLosses(NamedTuple):
    """The adversarial and unweighted class losses of one step. The field names are columns of losses.csv."""

    d_loss: float
    g_loss: float
    d_class_loss: float
    g_class_loss: float
    """This includes the weighted L1, feature matching and coverage losses."""
