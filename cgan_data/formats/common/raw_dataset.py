"""The result of a format's reader: images with labels or conditions, not yet decoded or resized."""

from dataclasses import dataclass

import numpy as np

from cgan_data.images.image_file import ImageFiles
from cgan_data.structure.inventory import InventoryEntry

PLACEHOLDER_CLASSES = ("the data",)
"""The single class of a paired dataset, whose images have conditions instead of labels."""


@dataclass(frozen=True)
class RawSplit:
    images: ImageFiles | np.ndarray
    """Image files, or uint8 [N, H, W, C] with one or three channels."""
    labels: np.ndarray
    """int64 [N], indices into `RawDataset.classes`."""
    conditions: ImageFiles | np.ndarray | None = None
    """In a paired dataset, each image's input image, mask or vector."""
    is_synthetic: np.ndarray | None = None
    """bool [N], or None if no image is known to be generated."""


@dataclass(frozen=True)
class RawDataset:
    classes: tuple[str, ...]
    train: RawSplit
    held_out: RawSplit | None
    """The dataset's own test split, or else its validation split, or None if it has neither."""
    notes: tuple[str, ...] = ()
    """The reader's assumptions, which the summary reports."""
    external_files: tuple[str, ...] = ()
    """The absolute paths of files that a table names and that the dataset's file listing does not contain."""
    columns: tuple[str, ...] = ()
    """The column names of a vector condition."""
    inventory: tuple[InventoryEntry, ...] = ()
    """The files and rows that are in neither split."""
