"""Weight initialization."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Conv2d | nn.Linear)
WeightedLayer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear

_TRUNCATED_NORMAL_STD = 0.8796  # The standard deviation of a standard normal truncated at +-2.


def init_glorot(layer: Layer, *, residual: bool = False) -> Layer:
    """Glorot-uniform weights and a zero bias. SNGAN scales its residual branches' weights by sqrt(2)."""
    nn.init.xavier_uniform_(layer.weight, gain=2**0.5 if residual else 1.0)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _init_truncated_normal(weight: Tensor) -> None:
    """Draw from a normal distribution truncated at two standard deviations, with Glorot's variance."""
    std = math.sqrt(2 / (sum(weight.shape[:2]) * weight[0, 0].numel())) / _TRUNCATED_NORMAL_STD
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


INITIALIZERS: dict[str, Callable[[Tensor], object] | None] = {
    "default": None,
    "truncated_normal": _init_truncated_normal,
    "orthogonal": nn.init.orthogonal_,
}


def initialize_weights(network: nn.Module, name: str) -> None:
    """Apply the initializer `name` to all layers except embeddings.

    At the scale of a weight matrix, a label embedding is too small for the generator to learn to use it.
    """
    if initializer := INITIALIZERS[name]:
        for layer in network.modules():
            if isinstance(layer, WeightedLayer):
                initializer(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
