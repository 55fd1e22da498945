"""How much of a set's variance lies along the principal components of real images."""

import torch
from torch import Tensor

_COMPONENT_COUNT = 8


def compute_principal_components(points: Tensor) -> Tensor:
    """Return the leading principal components [K, D] of `points` [N, D], with K at most 8 and less than N."""
    components: Tensor = torch.linalg.svd(points - points.mean(dim=0), full_matrices=False).Vh
    return components[: min(_COMPONENT_COUNT, len(points) - 1)]


def compute_explained_variance(points: Tensor, components: Tensor) -> float | None:
    """Return the fraction of the variance of `points` [N, D] along `components`, or None if all points are equal."""
    if (points == points[0]).all():
        return None
    centered = points - points.mean(dim=0)
    return float((centered @ components.T).square().sum() / centered.square().sum())
