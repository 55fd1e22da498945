"""Improved precision and recall (Kynkaanniemi et al., 2019)."""

import torch
from torch import Tensor

from cgan_eval.metrics.nearest import find_k_nearest

_NEIGHBOR_COUNT = 3


def compute_precision_recall(real: Tensor, synthetic: Tensor) -> tuple[float, float]:
    """Return the fraction of `synthetic` inside the manifold of `real`, and of `real` inside that of `synthetic`.

    A set's manifold is the union of the balls that reach from each of its points to that point's third neighbor.
    """
    distances = torch.cdist(real, synthetic)
    # Within its own set, a point's nearest neighbor is the point itself.
    real_radii, synthetic_radii = (find_k_nearest(x, x, _NEIGHBOR_COUNT + 1)[0][:, -1] for x in (real, synthetic))
    precision = (distances < real_radii[:, None]).any(dim=0).float().mean()
    recall = (distances < synthetic_radii).any(dim=1).float().mean()
    return float(precision), float(recall)
