"""Pixel distances to the nearest real images, in RMS grey levels, and the near-duplicates that they reveal."""

import math

import numpy as np
import torch
from torch import Tensor

from cgan_eval.metrics.nearest import find_k_nearest
from cgan_eval.metrics.pixels import to_pixel_vectors

_REFERENCE_CHUNK_SIZE = 10_000
_MAX_DUPLICATE_COUNT, _MAX_DUPLICATE_FRACTION = 32, 1 / 4
_DUPLICATE_DISTANCE_RATIO = 1 / 3


def find_neighbors(images: np.ndarray, reference_images: np.ndarray, count: int = 1) -> tuple[Tensor, Tensor]:
    """Return the distances to each image's `count` nearest reference images, ascending, and their indices.

    Both have the shape [N, min(count, len(reference_images))].
    """
    points = to_pixel_vectors(images)
    distances, indices = torch.empty(len(images), 0), torch.empty(len(images), 0, dtype=torch.int64)
    for start in range(0, len(reference_images), _REFERENCE_CHUNK_SIZE):
        references = to_pixel_vectors(reference_images[start : start + _REFERENCE_CHUNK_SIZE])
        chunk_distances, chunk_indices = find_k_nearest(points, references, min(count, len(references)))
        distances, order = torch.cat([distances, chunk_distances], dim=1).sort(stable=True)
        indices = torch.cat([indices, start + chunk_indices], dim=1).gather(1, order[:, :count])
        distances = distances[:, :count]
    return distances * 255 / math.sqrt(points.shape[1]), indices


def find_near_duplicates(images: np.ndarray, reference_images: np.ndarray) -> np.ndarray:
    """Return a boolean array that is true for the images that have a near-duplicate in `reference_images`."""
    if not len(images):
        return np.zeros(0, bool)
    distances, _ = find_neighbors(images, reference_images, _get_neighbor_count(len(reference_images)))
    return (_count_near_duplicates(distances) > 0).numpy()


def compute_distinct_spacing(images: np.ndarray) -> Tensor:
    """Return each image's distance to the nearest other image that is not a near-duplicate of it."""
    distances = find_neighbors(images, images, 1 + _get_neighbor_count(len(images)))[0][:, 1:]
    return distances.gather(1, _count_near_duplicates(distances)[:, None])[:, 0]


def _get_neighbor_count(reference_count: int) -> int:
    """A cluster with more than `_MAX_DUPLICATE_FRACTION` of the images is a mode of the data, not duplicates."""
    return 1 + min(_MAX_DUPLICATE_COUNT, int(_MAX_DUPLICATE_FRACTION * reference_count))


def _count_near_duplicates(distances: Tensor) -> Tensor:
    """Count, in each row of ascending distances, the neighbors before the last jump by a factor of 3 or more.

    The criterion is a ratio within one row, so it depends neither on the data's contrast nor on how many other
    images are duplicates.
    """
    is_before_jump = distances[:, :-1] < _DUPLICATE_DISTANCE_RATIO * distances[:, 1:]
    counts = is_before_jump * torch.arange(1, 1 + is_before_jump.shape[1])
    return torch.nn.functional.pad(counts, (1, 0)).amax(dim=1)
