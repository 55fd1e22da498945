"""Self-attention over the positions of a feature map (Zhang et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture, select_attention_stage


class SelfAttention(nn.Module):
    """x + gamma * out(softmax(query . key) value), with keys and values pooled 2x2. gamma starts at 0."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        key_channels, value_channels = max(channels // 8, 1), max(channels // 2, 1)
        self.query, self.key, self.value = (
            nn.Conv2d(channels, out_channels, 1, bias=False)
            for out_channels in (key_channels, key_channels, value_channels)
        )
        self.out = nn.Conv2d(value_channels, channels, 1, bias=False)
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        window = min(x.shape[2], 2), min(x.shape[3], 2)
        key, value = (functional.max_pool2d(layer(x), window).flatten(2) for layer in (self.key, self.value))
        # scaled_dot_product_attention has no second derivative, which the gradient penalties need.
        weights = (self.query(x).flatten(2).mT @ key).softmax(dim=2)
        return x + self.gamma * self.out((value @ weights.mT).unflatten(2, x.shape[2:]))


def build_attention_layers(architecture: Architecture, widths: Sequence[int]) -> nn.ModuleList:
    """Return the layer after each upsampling stage of `widths`: `SelfAttention` for at most one, else identity."""
    sides = [max(architecture.stem_size) << stage + 1 for stage in range(len(widths))]
    attention_index = select_attention_stage(sides, architecture.attention) if sides else None
    return nn.ModuleList(
        SelfAttention(width) if stage == attention_index else nn.Identity() for stage, width in enumerate(widths)
    )
