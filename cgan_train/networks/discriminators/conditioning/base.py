"""The base class of the discriminator heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_data.conditions import Condition, LabelCondition
from cgan_train.networks.architecture import Architecture


class ConditionConcat(nn.Module):
    """Concatenates `channels` channels of the encoded condition to the input of the stage at `stage_index`."""

    def __init__(self, encoder: nn.Module, channels: int, stage_index: int) -> None:
        super().__init__()
        self.code, self.channels, self.stage_index = encoder, channels, stage_index

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        code = self.code(label)
        if code.ndim == 4:
            code = (
                functional.adaptive_avg_pool2d(code, (x.shape[2], x.shape[3]))
                if code.shape[2:] != x.shape[2:]
                else code
            )
            code = code.contiguous(memory_format=torch.channels_last)
        elif x.ndim == 4:
            code = code[:, :, None, None].expand(-1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)
        return torch.cat([x, code], dim=1)


class Head(nn.Module):
    """Maps features [N, F] and labels [N] to scores [N]. With patches, features and scores have one more axis.

    The two class losses are added to the adversarial losses. Real and fake images have the same labels.
    """

    condition_types: tuple[type[Condition], ...] = (LabelCondition,)
    """The condition types that this head supports."""
    has_class_loss = True
    """Whether it has class losses, which need the features of whole images."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.psi = nn.Linear(feature_count, 1)

    @classmethod
    def from_architecture(cls, feature_count: int, architecture: Architecture) -> "Head":
        return cls(feature_count, architecture.classes)

    @staticmethod
    def build_concat(architecture: Architecture, stage_count: int) -> ConditionConcat | None:
        """Return the module that feeds the condition into the backbone, or None if only the head uses it."""
        return None

    def forward(self, features: Tensor, label: Tensor) -> Tensor:
        return self.psi(features)[..., 0]

    def compute_discriminator_loss(self, real_features: Tensor, fake_features: Tensor, label: Tensor) -> Tensor:
        return real_features.new_zeros(())

    def compute_generator_loss(self, fake_features: Tensor, label: Tensor) -> Tensor:
        return fake_features.new_zeros(())


class Unconditional(Head):
    """Ignores the condition. It serves as the baseline in experiments."""

    condition_types, has_class_loss = (Condition,), False
