"""The Muon optimizer (Jordan et al., 2024) for convolutions. `torch.optim.Muon` accepts only matrices, in bfloat16."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.6
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 3


class Muon:
    """Nesterov momentum with orthogonalized updates. It rescales the weights, so batch norm must follow each layer."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._states = [(weight, torch.zeros_like(weight)) for weight in weights]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for weight, momentum in self._states:
            assert weight.grad is not None
            update = weight.grad.add(momentum.mul_(_MOMENTUM).add_(weight.grad), alpha=_MOMENTUM)
            weight.mul_(math.sqrt(len(weight)) / weight.norm())
            weight.sub_(_orthogonalize(update.flatten(1)).view(weight.shape), alpha=learning_rate)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` toward 1 by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
