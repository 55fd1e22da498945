"""Conditions every norm on a segmentation mask (Park et al., 2019)."""

from typing import Any

from torch import Tensor, nn

from cgan_data.conditions import MaskCondition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.encoding import ConditionEncoding, pad_to_last_feature_map
from cgan_train.networks.layers.spatial_norm import SpatialNorm

_MAX_HIDDEN_CHANNELS = 128


class SpadeConditioner(Conditioner):
    condition_type = MaskCondition

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.encoding = ConditionEncoding(architecture.condition)

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Any]]:
        """Downsample the mask by taking the center of each block, so that values are never interpolated."""
        mask = pad_to_last_feature_map(label.float(), self.architecture)
        strides = (2**level for level in range(len(self.architecture.widths)))
        one_hot_masks = (self.encoding(mask[:, stride // 2 :: stride, stride // 2 :: stride]) for stride in strides)
        return z, [({one_hot.shape[2]: one_hot for one_hot in one_hot_masks}, z)] * self.stage_count

    def build_norm(self, channels: int) -> nn.Module:
        hidden_channels = min(2 * self.architecture.widths[-1], _MAX_HIDDEN_CHANNELS)
        return SpatialNorm(channels, self.encoding.channels, hidden_channels, self.architecture.z_dim)
