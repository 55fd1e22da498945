"""The image grid that shows a run's progress. It uses the same noise at every checkpoint."""

import numpy as np
import torch

from cgan_data.images.grid import DEFAULT_ROWS, make_class_captions, prepend_condition_column
from cgan_data.images.transforms import to_pixels
from cgan_data.loading.dataset import Dataset
from cgan_train.storage.checkpoint import Checkpoint

_SAMPLES_PER_CLASS, _PAIR_COUNT, _SAMPLES_PER_PAIR = 10, 12, 5


@torch.no_grad()
def render_preview(checkpoint: Checkpoint, dataset: Dataset) -> tuple[np.ndarray, list[str]]:
    """Return the image grid and its row captions.

    A row shows one class, or one training pair: its input image or mask, its real image, and generated images.
    """
    rng = torch.Generator().manual_seed(0)

    def generate_grid(conditions: np.ndarray, column_count: int) -> np.ndarray:
        noises = (torch.randn(column_count, checkpoint.architecture.z_dim, generator=rng) for _ in conditions)
        rows = zip(noises, torch.from_numpy(conditions[:, None].repeat(column_count, axis=1)), strict=True)
        return np.stack([to_pixels(checkpoint.generator(*row).numpy()) for row in rows])

    if dataset.condition is None:
        labels = np.arange(min(len(checkpoint.classes), DEFAULT_ROWS))
        return generate_grid(labels, _SAMPLES_PER_CLASS), make_class_captions(labels, checkpoint.classes)
    indices = np.unique(np.linspace(0, len(dataset.labels) - 1, _PAIR_COUNT).astype(np.int64))
    images = np.hstack([dataset.images[indices, None], generate_grid(dataset.conditions[indices], _SAMPLES_PER_PAIR)])
    captions = [f"pair {index}" for index in dataset.source_indices[indices]]
    return prepend_condition_column(dataset.condition, dataset.conditions[indices], images), captions
