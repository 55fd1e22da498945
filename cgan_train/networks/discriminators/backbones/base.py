"""The description of a backbone. Stages are built later, because a condition may add to their input channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from cgan_data.images.transforms import Shape


@dataclass(frozen=True)
class Stage:
    build: Callable[[int], nn.Module]
    channels: int
    size: tuple[int, int] | None
    """The height and width of the output feature map; None for a vector."""


@dataclass(frozen=True)
class Backbone:
    stages: Sequence[Stage]
    uses_sum_pooling: bool = False
    """Whether the features are the spatial sum of a ReLU instead of the flattened last feature map."""
    scores_patches: bool = False
    """Whether each position of the last feature map gets its own score."""
    feature_branches: Sequence[tuple[Shape, "Backbone"]] = ()
    """For each feature map of the pretrained network: its shape, and a backbone that scores it."""


def make_leaky_relu_builder(
    layer: Callable[..., nn.Module], negative_slope: float, *arguments: object
) -> Callable[[int], nn.Module]:
    """Return a function that builds `layer(in_channels, *arguments)` followed by LeakyReLU."""
    return lambda in_channels: nn.Sequential(layer(in_channels, *arguments), nn.LeakyReLU(negative_slope, inplace=True))
