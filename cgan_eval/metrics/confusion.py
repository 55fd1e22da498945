"""The confusion matrix of a classifier, and a confidence bound on its accuracy."""

import math

from torch import Tensor

_Z = 1.96  # The 97.5th percentile of the standard normal distribution.


def compute_confusion_matrix(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """Return the number of images for each [label, prediction]."""
    return (labels * class_count + predictions).bincount(minlength=class_count**2).view(class_count, class_count)


def compute_wilson_lower_bound(success_count: int, trial_count: int) -> float:
    """Return the lower end of the 95% Wilson score interval of the rate `success_count / trial_count`."""
    variance = success_count * (trial_count - success_count) / trial_count
    return (success_count + _Z**2 / 2 - _Z * math.sqrt(variance + _Z**2 / 4)) / (trial_count + _Z**2)
