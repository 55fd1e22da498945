"""Spatially-adaptive normalization, or SPADE (Park et al., 2019)."""

import torch
from torch import Tensor, nn


class SpatialNorm(nn.Module):
    """y = (1 + gain) * (x - mean) / std + bias, with per-pixel gain and bias from two convolutions of a mask.

    z adds a bias to the hidden layer, so that it can change the style of every region. Where the mask is uniform, this
    equals conditional batch norm.
    """

    def __init__(self, channels: int, value_count: int, hidden_channels: int, z_dim: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.hidden, self.style = (
            nn.Conv2d(value_count, hidden_channels, 3, padding=1),
            nn.Linear(z_dim, hidden_channels, bias=False),
        )
        self.gain, self.bias = (nn.Conv2d(hidden_channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor, condition: tuple[dict[int, Tensor], Tensor]) -> Tensor:
        """`condition` is the one-hot masks, keyed by their height, and z."""
        one_hot_masks, z = condition
        hidden = (self.hidden(one_hot_masks[x.shape[2]]) + self.style(z)[:, :, None, None]).relu()
        return torch.addcmul(self.bias(hidden), self.norm(x), 1 + self.gain(hidden))
