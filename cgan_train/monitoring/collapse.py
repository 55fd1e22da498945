"""Detects mode collapse: a generator that returns nearly one image for a class, or for every condition."""

import numpy as np
import torch

from cgan_data.images.transforms import to_pixels
from cgan_data.loading.dataset import Dataset
from cgan_train.storage.checkpoint import ALL_CONDITIONS, Checkpoint

_IMAGE_COUNT, _MAX_CLASSES = 10, 200
_MIN_STD_RATIO = 0.05


def _compute_pixel_std(images: np.ndarray) -> float:
    return float(np.sqrt(images.astype(np.float32).var(axis=0).mean()))


def find_collapsed_classes(checkpoint: Checkpoint, dataset: Dataset) -> list[str]:
    """Return the classes whose pixel standard deviation is under `_MIN_STD_RATIO` of that of real images.

    At most `_MAX_CLASSES` evenly spaced classes are tested. Paired data is tested as one class named
    `ALL_CONDITIONS`, across different conditions, because one condition may determine its image.
    """
    names, collapsed = checkpoint.classes or (ALL_CONDITIONS,), []
    z = torch.randn(_IMAGE_COUNT, checkpoint.architecture.z_dim, generator=torch.Generator().manual_seed(0))
    for label in range(0, len(names), -(-len(names) // _MAX_CLASSES)):
        indices = np.flatnonzero(dataset.labels == label)
        indices = indices[:: -(-len(indices) // _IMAGE_COUNT)]
        conditions = torch.from_numpy(dataset.conditions[np.resize(indices, _IMAGE_COUNT)])
        with torch.no_grad():
            synthetic_images = to_pixels(checkpoint.generator(z, conditions).numpy())
        if _compute_pixel_std(synthetic_images) < _MIN_STD_RATIO * _compute_pixel_std(dataset.images[indices]):
            collapsed.append(names[label])
    return collapsed
