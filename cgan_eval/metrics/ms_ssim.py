"""MS-SSIM: multi-scale structural similarity (Wang, Simoncelli and Bovik, 2003)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cgan_eval.metrics.pixels import to_float_tensor

_BATCH_SIZE = 10
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW_SIZE, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def compute_ms_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the similarity [N] of each pair of images.

    Images under 176 px use only the scales at which the window fits, with the weights renormalized.
    """
    side = min(first.shape[2:])
    window_size = min(_WINDOW_SIZE, side - 1 + side % 2)
    window = (-((torch.arange(window_size) - window_size // 2) ** 2) / (2 * _SIGMA**2)).softmax(dim=0)
    weights = torch.tensor([weight for scale, weight in enumerate(_SCALE_WEIGHTS) if side >> scale >= window_size])

    def apply_window(x: Tensor) -> Tensor:
        return (x.unfold(2, window_size, 1) @ window).unfold(3, window_size, 1) @ window

    terms = []
    for scale in range(len(weights)):
        mean1, mean2 = apply_window(first), apply_window(second)
        variance_sum = apply_window(first**2 + second**2) - mean1**2 - mean2**2
        term = (2 * (apply_window(first * second) - mean1 * mean2) + _C2) / (variance_sum + _C2)
        if scale == len(weights) - 1:
            term = term * (2 * mean1 * mean2 + _C1) / (mean1**2 + mean2**2 + _C1)
        terms.append(term.mean(dim=(2, 3)).relu())
        first, second = functional.avg_pool2d(first, 2), functional.avg_pool2d(second, 2)
    return (torch.stack(terms, dim=-1) ** (weights / weights.sum())).prod(dim=-1).mean(dim=1)


def compute_mean_ms_ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean similarity of corresponding uint8 images [N, H, W, C], computed in batches."""
    batches = (slice(start, start + _BATCH_SIZE) for start in range(0, len(first), _BATCH_SIZE))
    values = [compute_ms_ssim(to_float_tensor(first[batch]), to_float_tensor(second[batch])) for batch in batches]
    return float(torch.cat(values).mean())
