"""The mixtures of real and synthetic images that a user can choose between."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cgan_eval.scores import REAL, REAL_AND_SYNTHETIC, REAL_OVERSAMPLED, SYNTHETIC

_MIN_IMBALANCE_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class TrainingSets:
    """`images` has `real_count` real images followed by synthetic ones. Each training set is a selection of them."""

    images: np.ndarray
    labels: np.ndarray
    real_count: int
    indices: dict[str, np.ndarray]
    """For each training set, its indices into `images`. `REAL` and `SYNTHETIC` have the same sequence of labels."""

    def get_synthetic_images(self, label: int) -> np.ndarray:
        """Return the class's synthetic images in the order of generation."""
        return self.images[self.real_count :][self.labels[self.real_count :] == label]


def build_training_sets(
    real_images: np.ndarray, real_labels: np.ndarray, generate_images: Callable[[int, int], np.ndarray], max_images: int
) -> TrainingSets:
    """`generate_images(label, count)` returns the first `count` synthetic images of a class.

    Imbalanced classes are filled to the size of the largest, as by `cgan generate --balance`, once with repeated real
    images and once with synthetic ones. Fewer than `2 * max_images` are added. Balanced classes are doubled instead.
    """
    real_count, (classes, counts) = len(real_labels), np.unique(real_labels, return_counts=True)
    is_imbalanced = counts.max() >= _MIN_IMBALANCE_RATIO * counts.min()
    target_count = min(counts.max(), 2 * max_images // len(classes))
    added_counts = (target_count - counts).clip(min=0) if is_imbalanced else counts
    synthetic_counts = np.maximum(counts, added_counts)
    labels = np.concatenate([real_labels, np.repeat(classes, synthetic_counts)])
    images = np.empty((len(labels), *real_images.shape[1:]), np.uint8)
    images[:real_count] = real_images

    real, synthetic = np.arange(real_count), np.empty(real_count, np.int64)
    oversampled, mixed, start = [real], [real], real_count
    for label, added_count, synthetic_count in zip(classes, added_counts, synthetic_counts, strict=True):
        images[start : start + synthetic_count] = generate_images(int(label), int(synthetic_count))
        class_indices = np.flatnonzero(real_labels == label)
        synthetic[class_indices] = start + np.arange(len(class_indices))
        oversampled.append(np.resize(class_indices, added_count))
        mixed.append(start + np.arange(added_count))
        start += synthetic_count
    indices = {REAL: real}
    if is_imbalanced:
        indices[REAL_OVERSAMPLED] = np.concatenate(oversampled)
    indices |= {REAL_AND_SYNTHETIC: np.concatenate(mixed), SYNTHETIC: synthetic}
    return TrainingSets(images=images, labels=labels, real_count=real_count, indices=indices)
