"""Converts a condition to the float tensor that a network takes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_data.conditions import Condition, ImageCondition, MaskCondition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.layers.one_hot import OneHot


class ConditionEncoding(nn.Module):
    """Encodes labels and masks as one-hot, and scales images and vectors to [-1, 1]. It has no parameters."""

    values: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, condition: Condition | None, class_count: int = 0) -> None:
        super().__init__()
        self.condition = condition
        self.channels = (len(condition.values) or condition.shape[-1]) if condition else class_count
        for name in ("values", "low", "high") if condition else ():
            # Checkpoints do not store these buffers, so they must not be created on the meta device.
            tensor = torch.tensor(getattr(condition, name), dtype=torch.float32, device="cpu")
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return [N, channels], or [N, channels, H, W] for images and masks."""
        condition = self.condition
        if condition is None:
            return OneHot(self.channels)(inputs)
        if isinstance(condition, ImageCondition):
            return inputs.permute(0, 3, 1, 2).float() / 127.5 - 1
        if isinstance(condition, MaskCondition):
            return (inputs[..., None].float() == self.values).float().permute(0, 3, 1, 2)
        low, high = self.low, self.high
        # A column that was constant in training has untrained weights, so it is set to 0.
        return (inputs - (low + high) / 2) * torch.where(high > low, 2 / (high - low), 0)


def pad_to_last_feature_map(x: Tensor, architecture: Architecture) -> Tensor:
    """Zero-pad `x` [..., H, W] at the bottom and right to the size of the generator's last feature map."""
    factor = 2 ** (len(architecture.widths) - 1)
    bottom, right = (-side % factor for side in architecture.shape[:2])
    return functional.pad(x, (0, right, 0, bottom)) if bottom or right else x
