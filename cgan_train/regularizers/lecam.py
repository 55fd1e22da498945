"""LeCam regularization (Tseng et al., 2021)."""

import torch
from torch import Tensor, nn

_DECAY = 0.99


class LeCam(nn.Module):
    """E[max(D(real) - a_fake, 0)^2] + E[max(a_real - D(fake), 0)^2], for moving averages a of the scores."""

    anchors: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.zeros(2))

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        self.anchors.lerp_(torch.stack([real.mean(), fake.mean()]).detach(), 1 - _DECAY)
        return (real - self.anchors[1]).relu().square().mean() + (self.anchors[0] - fake).relu().square().mean()
