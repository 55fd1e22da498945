"""Nearest neighbors by Euclidean distance, in bounded memory."""

import torch
from torch import Tensor

_CHUNK_SIZE = 1000


def find_k_nearest(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's distances to its `count` nearest references, ascending, and their indices: [N, count]."""
    chunks = queries.flatten(1).split(_CHUNK_SIZE)
    results = [torch.cdist(chunk, references.flatten(1)).topk(count, largest=False) for chunk in chunks]
    return torch.cat([result.values for result in results]), torch.cat([result.indices for result in results])
