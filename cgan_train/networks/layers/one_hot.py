"""One-hot encoding of labels."""

import torch
from torch import Tensor, nn


class OneHot(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count

    def forward(self, label: Tensor) -> Tensor:
        return (label[:, None] == torch.arange(self.class_count, device=label.device)).float()
