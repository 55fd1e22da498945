"""In-memory arrays of images with their labels or conditions."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError, format_list
from cgan_data.classes import resolve_class_names
from cgan_data.conditions import Condition
from cgan_data.formats.common.raw_dataset import PLACEHOLDER_CLASSES, RawDataset, RawSplit
from cgan_data.images.arrays import convert_image_arrays
from cgan_data.images.image_file import ImageFiles

Arrays = tuple[ArrayLike | ImageFiles, ArrayLike]
"""Images, and their labels or conditions."""


def read_arrays(train: Arrays, held_out: Arrays | None = None, classes: ArrayLike | None = None) -> RawDataset:
    """With `classes`, integer labels index it. Otherwise the sorted distinct training labels are the classes."""
    values = np.unique(validate_labels(train[1]))
    names = resolve_class_names([str(name) for name in (values if classes is None else validate_labels(classes))])
    if classes is not None:
        values = np.array(names) if values.dtype.kind == "U" else np.arange(len(names))
    labels_by_value = {value: label for label, value in enumerate(values.tolist())}

    def make_split(images: ImageFiles | np.ndarray, label_array: ArrayLike) -> RawSplit:
        labels = validate_labels(label_array).tolist()
        if not isinstance(images, ImageFiles) and len(images) != len(labels):
            raise InputError(f"There are {len(images):,} images but {len(labels):,} labels.")
        if unknown_labels := set(labels) - labels_by_value.keys():
            raise InputError(
                f"Labels {format_list(sorted(unknown_labels))} match no class. "
                f"The classes' labels are {format_list(labels_by_value)}."
            )
        return RawSplit(images, np.array([labels_by_value[label] for label in labels], np.int64))

    splits = [train] if held_out is None else [train, held_out]
    images: list[Any] = [split_images for split_images, _ in splits]
    notes: tuple[str, ...] = ()
    if not isinstance(train[0], ImageFiles):
        images, notes = convert_image_arrays(list(map(np.asarray, images)))
    raw_splits = list(map(make_split, images, (labels for _, labels in splits)))
    return RawDataset(names, raw_splits[0], None if held_out is None else raw_splits[1], notes)


def read_paired_arrays(
    condition: Condition, train: Arrays, held_out: Arrays | None = None, columns: tuple[str, ...] = ()
) -> RawDataset:
    """Read images with conditions of the type of `condition`. `columns` are the column names of a vector."""
    splits = [train] if held_out is None else [train, held_out]
    images, notes = convert_image_arrays([np.asarray(split_images) for split_images, _ in splits])
    conditions = [np.asarray(split_conditions) for _, split_conditions in splits]
    for split_images, array in zip(images, conditions, strict=True):
        if array.shape != (len(split_images), *conditions[0].shape[1:]):
            raise make_count_error(len(split_images), condition, array)
    conditions, condition_notes = condition.convert_arrays(conditions)
    raw_splits = [
        RawSplit(split_images, np.zeros(len(array), np.int64), array)
        for split_images, array in zip(images, conditions, strict=True)
    ]
    held_out_split = None if held_out is None else raw_splits[1]
    return RawDataset(PLACEHOLDER_CLASSES, raw_splits[0], held_out_split, notes + condition_notes, columns=columns)


def make_count_error(image_count: int, condition: Condition, conditions: np.ndarray) -> InputError:
    return InputError(f"There are {image_count:,} images, but {condition.noun} of shape {list(conditions.shape)}.")


def validate_labels(values: ArrayLike) -> np.ndarray:
    """Return `values`, of shape [N] or [N, 1], as int64 [N] or as an array of strings."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or not len(labels):
        raise InputError(
            f"Labels must be one integer or name per image, not an array of shape {labels.shape}. "
            "For other conditions, use the preset vector, spade or pix2pix."
        )
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "replace")
    if labels.dtype.kind in "OUT":
        return np.array([str(label) for label in labels])
    if labels.dtype.kind not in "iubf" or not (np.isfinite(labels) & (labels == np.round(labels * 1))).all():
        raise InputError("Labels must be integers or names, but some are fractions or not numbers.")
    return labels.astype(np.int64)
