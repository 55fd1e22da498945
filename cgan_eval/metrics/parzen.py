"""The Parzen window estimate of log-likelihood (Goodfellow et al., 2014)."""

import math

import torch
from torch import Tensor

_BANDWIDTHS = torch.logspace(-2, 0, 21).tolist()
_CHUNK_SIZE = 250
_MIN_EXPONENT = -60  # Smaller terms do not change the sum, and exp() is slow for results that underflow.


def compute_log_likelihoods(points: Tensor, samples: Tensor, bandwidths: list[float]) -> Tensor:
    """Return the log densities [bandwidths, points] under a mixture with one isotropic Gaussian per sample."""
    points, samples = points.flatten(1), samples.flatten(1)
    squared_norms, scales = samples.square().sum(dim=1), [-0.5 / sigma**2 for sigma in bandwidths]
    log_sums = []
    for chunk in points.split(_CHUNK_SIZE):
        squared_distances = torch.addmm(squared_norms, chunk, samples.T, alpha=-2)
        minima = squared_distances.amin(dim=1)
        excess, nearest = squared_distances.sub_(minima[:, None]), minima + chunk.square().sum(dim=1)
        log_sums.append(
            torch.stack(
                [
                    (excess * scale).clamp_(min=_MIN_EXPONENT).exp_().sum(dim=1).log() + nearest * scale
                    for scale in scales
                ]
            )
        )
    log_normalizers = torch.tensor([points.shape[1] * math.log(sigma * math.sqrt(2 * math.pi)) for sigma in bandwidths])
    return torch.cat(log_sums, dim=1).double() - log_normalizers[:, None] - math.log(len(samples))


def compute_parzen_score(held_out: Tensor, samples: Tensor) -> tuple[float, float, float]:
    """Return the mean log-likelihood of `held_out`, its standard error and the bandwidth.

    The first tenth of `held_out` selects the bandwidth, and the rest is scored.
    """
    validation_count = max(len(held_out) // 10, 1)
    validation_scores = compute_log_likelihoods(held_out[:validation_count], samples, _BANDWIDTHS).mean(dim=1)
    bandwidth = _BANDWIDTHS[int(validation_scores.argmax())]
    (scores,) = compute_log_likelihoods(held_out[validation_count:], samples, [bandwidth])
    return float(scores.mean()), float(scores.std() / math.sqrt(len(scores))), bandwidth
