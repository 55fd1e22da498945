"""A small network predicts each norm's gain and bias offsets from a vector condition (de Vries et al., 2017)."""

import torch
from torch import Tensor, nn

from cgan_data.conditions import VectorCondition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.conditional_norm import ProjectedBatchNorm
from cgan_train.networks.layers.encoding import ConditionEncoding

_HIDDEN_DIM, _STEM_FEATURE_COUNT = 128, 16


class PredictedConditioner(Conditioner):
    """The norms share one hidden layer.

    The stem takes `_STEM_FEATURE_COUNT` features of it: enough to determine the layout without dominating z.
    """

    condition_type = VectorCondition

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.encoding = ConditionEncoding(architecture.condition)
        self.hidden = nn.Linear(self.encoding.channels, _HIDDEN_DIM)
        nn.init.kaiming_normal_(self.hidden.weight)
        self.for_stem = nn.Linear(_HIDDEN_DIM, _STEM_FEATURE_COUNT)
        nn.init.kaiming_normal_(self.for_stem.weight, nonlinearity="linear")
        self.stem_in_features += _STEM_FEATURE_COUNT

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        hidden = self.hidden(self.encoding(label)).relu()
        return torch.cat([z, self.for_stem(hidden)], dim=1), [hidden] * self.stage_count

    def build_norm(self, channels: int) -> nn.Module:
        """Return a layer that is initially almost equal to unconditional batch norm."""
        layer = ProjectedBatchNorm(channels, _HIDDEN_DIM)
        for linear in (layer.gain, layer.bias):
            nn.init.normal_(linear.weight, std=1e-4)  # Spectral norm would divide by zero at std=0.
        return layer
