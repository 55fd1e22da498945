"""The order of a dataset: class counts are exact, and each class is spread evenly over the indices and the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def interleave_labels(counts: Sequence[int], start: int, stop: int) -> np.ndarray:
    """Return the labels at the indices [start, stop), at a cost that does not depend on `start`.

    In a dataset of T images and K classes, image j of a class of n images has the slot floor((2j + 1) T / 2n). Images
    are sorted by slot, then j, then label. If the counts differ by at most 1 and the larger ones come first, index i
    has the label i mod K.
    """
    class_counts, total = np.array(counts, np.int64), sum(counts)

    def count_images_before(slot: int) -> np.ndarray:
        """Return each class's number of images in lower slots. Their sum is within K / 2 of `slot`."""
        return (2 * class_counts * min(max(slot, 0), total) + total - 1) // (2 * total)

    first_j, stop_j = count_images_before(start - len(counts)), count_images_before(stop + len(counts))
    labels = np.repeat(np.arange(len(counts)), stop_j - first_j)
    j = np.arange(len(labels)) + (stop_j - np.cumsum(stop_j - first_j))[labels]
    sort_order = np.lexsort((labels, j, (2 * j + 1) * total // (2 * class_counts[labels])))
    return labels[sort_order[start - first_j.sum() : stop - first_j.sum()]]


@dataclass(frozen=True)
class ImageOrder:
    """Maps a dataset's rows to image indices, and indices to labels. Without real images, a row is an index.

    The indices number the synthetic images, then the real training images, then the test images, so real images do not
    change the synthetic ones. The rows are the stored order, which mixes the first two groups for sequential readers.
    """

    synthetic_counts: tuple[int, ...]
    real_counts: tuple[int, ...] = ()
    test_counts: tuple[int, ...] = ()

    @cached_property
    def synthetic_count(self) -> int:
        return sum(self.synthetic_counts)

    @cached_property
    def train_count(self) -> int:
        return self.synthetic_count + sum(self.real_counts)

    @cached_property
    def image_count(self) -> int:
        return self.train_count + sum(self.test_counts)

    def get_synthetic_indices(self, rows: range) -> range:
        """Return the indices of the synthetic images in `rows`."""
        start, stop = (min(row, self.train_count) * self.synthetic_count for row in (rows.start, rows.stop))
        return range(start // self.train_count, stop // self.train_count)

    def get_indices(self, rows: range) -> np.ndarray:
        """Return the image index of each of `rows`, which must belong to one split."""
        row_array = np.arange(rows.start, rows.stop)
        if not self.real_counts or rows.start >= self.train_count:
            return row_array
        preceding = np.arange(rows.start, rows.stop + 1) * self.synthetic_count // self.train_count
        return np.where(np.diff(preceding), preceding[:-1], self.synthetic_count + row_array - preceding[:-1])

    def get_labels(self, indices: np.ndarray) -> np.ndarray:
        """Return the labels of `indices`. Within each group of images, they must be consecutive and ascending."""
        labels, offset = np.empty(len(indices), np.int64), 0
        for counts in (self.synthetic_counts, self.real_counts, self.test_counts):
            is_in_group = (indices >= offset) & (indices < offset + sum(counts))
            if len(positions := indices[is_in_group] - offset):
                labels[is_in_group] = interleave_labels(counts, int(positions[0]), int(positions[-1]) + 1)
            offset += sum(counts)
        return labels
