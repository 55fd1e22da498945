"""The base class of the generator's conditioning methods."""

import math

from torch import Tensor, nn

from cgan_data.conditions import Condition, LabelCondition
from cgan_train.networks.architecture import Architecture

NOISE_DISTRIBUTIONS = ("normal", "uniform")


class _UnconditionalNorm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.norm(x)


class Conditioner(nn.Module):
    """Maps z and `label` to the stem's input [N, `stem_in_features`] and one condition per stage for its norms."""

    condition_type: type[Condition] = LabelCondition
    """The type of the `label` argument, which determines the data that the networks train on."""
    outputs_feature_map = False
    outputs_code = False
    """Whether the stem's input is a code, whose distribution is fitted to the real images."""

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__()
        self.architecture, self.stage_count, self.stem_in_features = architecture, stage_count, architecture.z_dim

    def forward(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        # Every model takes normal noise. erf(z / sqrt(2)) is exactly uniform on [-1, 1].
        return self.compute_inputs((z / math.sqrt(2)).erf() if self.architecture.noise == "uniform" else z, label)

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.compute_stem_input(z, label), [label] * self.stage_count

    def compute_stem_input(self, z: Tensor, label: Tensor) -> Tensor:
        return z

    def build_norm(self, channels: int) -> nn.Module:
        """Return a new layer that maps (x [N, channels, H, W], condition) to a tensor of the shape of x."""
        return _UnconditionalNorm(nn.BatchNorm2d(channels) if self.architecture.batch_norm else nn.Identity())
