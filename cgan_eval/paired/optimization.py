"""The training loop of the condition predictors."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)

_MAX_LEARNING_RATE = 3e-3


def train_network(
    network: Network,
    compute_loss: Callable[[np.ndarray], Tensor],
    image_count: int,
    step_count: int,
    batch_size: int,
    on_step: Callable[[], object],
) -> Network:
    """Minimize `compute_loss` over shuffled batches of indices below `image_count`. Return `network` in eval mode."""
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _MAX_LEARNING_RATE, total_steps=step_count)
    batch_size = min(batch_size, image_count)
    epoch_count = -(-step_count * batch_size // image_count)
    order = torch.cat([torch.randperm(image_count) for _ in range(epoch_count)])
    with torch.enable_grad():
        for indices in order[: step_count * batch_size].view(step_count, batch_size).numpy():
            optimizer.zero_grad()
            compute_loss(indices).backward()
            optimizer.step()
            scheduler.step()
            on_step()
    return network.eval()
