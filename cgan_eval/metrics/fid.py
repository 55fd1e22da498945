"""FID: the Frechet distance between Gaussians fitted to two sets of features (Heusel et al., 2017)."""

import torch
from torch import Tensor


def compute_fid(first: Tensor, second: Tensor) -> float:
    """Return |m1 - m2|^2 + tr(S1) + tr(S2) - 2 tr((S1 S2)^(1/2)) for the means m and the covariances S.

    With S = R'R, the last trace is the sum of the singular values of R1 R2', which is stable with few samples.
    """
    first, second = first.double(), second.double()
    r1, r2 = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, "r").R for x in (first, second))
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    distance = mean_term + r1.square().sum() + r2.square().sum() - 2 * torch.linalg.svdvals(r1 @ r2.T).sum()
    return max(float(distance), 0.0)
