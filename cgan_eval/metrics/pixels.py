"""Converts uint8 images [N, H, W, C] to the inputs of the metrics."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

MAX_COMPARISON_SIDE = 64
"""Larger images are downsampled to at most this size before distances between them are computed."""

_CHUNK_SIZE = 500


def to_float_tensor(images: np.ndarray) -> Tensor:
    """Return `images` as floats [N, C, H, W] in [0, 1]."""
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def get_downsampling_factor(height: int, width: int) -> int:
    """Return the smallest integer factor that reduces both sides to at most `MAX_COMPARISON_SIDE`."""
    return -(-max(height, width) // MAX_COMPARISON_SIDE)


def to_pixel_vectors(images: np.ndarray) -> Tensor:
    """Return `images` downsampled and flattened to floats [N, D] in [0, 1]."""
    factor = get_downsampling_factor(*images.shape[1:3])
    chunks = map(to_float_tensor, np.split(images, range(_CHUNK_SIZE, len(images), _CHUNK_SIZE)))
    return torch.cat([functional.avg_pool2d(chunk, factor, ceil_mode=True).flatten(1) for chunk in chunks])
