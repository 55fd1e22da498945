"""Partitions a dataset's records into training, held out, unlabeled and ignored."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError, format_list
from cgan_data.formats.arrays import Arrays, read_arrays, validate_labels
from cgan_data.formats.common.raw_dataset import RawDataset, RawSplit
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.inventory import EXAMPLE_COUNT, FILE, IGNORED, ROW, UNLABELLED
from cgan_data.structure.split_names import Split

_INTEGER = re.compile(r"(-?[0-9]+)(?:[.,]0*)?")


@dataclass(frozen=True)
class Shard:
    """Consecutive records: the rows of one container, or image files."""

    images: ImageFiles | np.ndarray
    labels: Sequence[Any]
    """None where a label is missing."""
    splits: Sequence[Split]
    get_name: Callable[[int], str]
    """Returns the name of the record at an index, for messages."""
    is_synthetic: Sequence[bool] | None = None
    """Which records the data marks as generated, if it has such marks."""


def make_array_shard(name: str, images: np.ndarray, labels: ArrayLike | None, split: Split) -> Shard:
    count = len(images) if images.ndim else 0
    values = [None] * count if labels is None else validate_labels(labels).tolist()
    if len(values) != count:
        raise InputError(f"{name} has {count:,} images but {len(values):,} labels.")
    return Shard(images, values, [split] * count, lambda index: f"{name}, row {index}")


def partition_records(
    tree: FileTree,
    splits: Sequence[Split],
    has_label: ArrayLike,
    get_name: Callable[[int], str],
    unit: str,
    is_synthetic: np.ndarray | np.bool = np.False_,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return boolean masks of the training and the held-out records, and enter all others in the inventory.

    The held-out split is the test split if that has labels, and otherwise the validation split. It never has
    a synthetic record.
    """
    codes, is_labeled = np.array(splits, np.int8), np.asarray(has_label, bool)
    is_training = (codes <= Split.TRAIN) & is_labeled
    if not is_training.any():
        example = f", for example {get_name(0)}" if len(codes) else ""
        raise InputError(
            f"{tree.location} has no labeled training images: all are unlabeled or in a test or validation split"
            f"{example}. Add a train split, or give the path of the split to train on."
        )
    is_eligible = (is_labeled | tree.is_legacy) & ~is_synthetic
    split = next((split for split in (Split.TEST, Split.VALIDATION) if (is_eligible & (codes == split)).any()), None)
    is_held_out = (codes == split) & is_labeled & ~is_synthetic
    is_remaining = ~is_training & ~is_held_out
    for role, reason, is_match in [
        (IGNORED, "outside the splits", codes == Split.OUTSIDE),
        (UNLABELLED, "no class or condition", ~is_labeled | (codes == Split.UNLABELED)),
        (IGNORED, "synthetic, in a test or validation split", is_synthetic),
        (IGNORED, "validation split; the test split is held out", is_remaining),
    ]:
        indices = np.flatnonzero(is_remaining & is_match)
        tree.inventory.add(role, reason, unit, len(indices), list(map(get_name, indices[:EXAMPLE_COUNT].tolist())))
        is_remaining[indices] = False
    # Version 1 trained on all of train/ if test/ existed, even without labels.
    return is_training, is_held_out if is_held_out.any() or (split and unit == FILE) else None


def build_raw_dataset(
    tree: FileTree, shards: Sequence[Shard], unit: str = ROW, classes: ArrayLike | None = None
) -> RawDataset:
    """With `classes`, integer labels index it. Otherwise each distinct training label is a class."""
    starts = [0, *accumulate(len(shard.labels) for shard in shards)]
    labels = [label for shard in shards for label in shard.labels]
    splits = [split for shard in shards for split in shard.splits]
    is_synthetic = np.fromiter(
        (mark for shard in shards for mark in shard.is_synthetic or [False] * len(shard.labels)), bool
    )

    def get_name(index: int) -> str:
        shard_index = bisect_right(starts, index) - 1
        return shards[shard_index].get_name(index - starts[shard_index])

    def select_records(mask: np.ndarray) -> Arrays:
        masks = zip(shards, np.split(mask, starts[1:-1]), strict=True)
        selections = [(shard.images, shard_mask) for shard, shard_mask in masks if shard_mask.any()]
        return concatenate_records(tree, selections), list(compress(labels, mask))

    def read_splits(held_out: Arrays | None) -> RawDataset:
        raw_dataset = read_arrays(select_records(is_training), held_out, classes)
        return replace(raw_dataset, train=replace(raw_dataset.train, is_synthetic=is_synthetic[is_training]))

    has_label = _find_labeled(labels, splits, classes)
    is_training, is_held_out = partition_records(tree, splits, has_label, get_name, unit, is_synthetic)
    if is_held_out is None:
        return read_splits(None)
    if not is_held_out.any():
        return replace(read_splits(None), held_out=RawSplit(ImageFiles(list), np.zeros(0, np.int64)))
    training_labels = set(compress(labels, is_training))
    if unknown_indices := [
        index for index in np.flatnonzero(is_held_out).tolist() if labels[index] not in training_labels
    ]:
        unknown_labels = dict.fromkeys(repr(labels[index]) for index in unknown_indices)
        raise InputError(
            f"The held-out split of {tree.location} has classes without training images: "
            f"{format_list(unknown_labels)}, for example {get_name(unknown_indices[0])}. The training classes are "
            f"{format_list(sorted(map(repr, training_labels)))}. Use the same spelling in both, or remove these images."
        )
    return read_splits(select_records(is_held_out))


def _find_labeled(labels: Sequence[Any], splits: Sequence[Split], classes: ArrayLike | None) -> list[bool]:
    """The label -1 means missing, except where it is a class: in training, and beside other labels of its split."""
    distinct_pairs = set(zip(splits, labels, strict=True))
    is_class = classes is None and any(split <= Split.TRAIN and label == -1 for split, label in distinct_pairs)
    class_splits = {
        split for split, label in distinct_pairs if is_class and (split <= Split.TRAIN or label not in (-1, None))
    }
    return [
        label is not None and (label != -1 or split in class_splits)
        for split, label in zip(splits, labels, strict=True)
    ]


def concatenate_records(tree: FileTree, selections: Sequence[tuple[Any, np.ndarray]]) -> Any:
    """Concatenate the records that each boolean mask selects from its array or `ImageFiles`."""

    def iterate_image_files() -> Iterator[ImageFile]:
        for images, mask in selections:
            yield from compress(images, mask)

    arrays = [images if mask.all() else images[mask] for images, mask in selections if isinstance(images, np.ndarray)]
    if len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
        raise InputError(f"The arrays of one split in {tree.location} differ in shape or dtype.")
    return ImageFiles(iterate_image_files) if not arrays else arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def parse_text_labels(tree: FileTree, labels: Sequence[str | None], get_name: Callable[[int], str]) -> list[Any]:
    """Convert the labels to integers if all are integers. Raise if two spellings may be one class."""
    first_indices: dict[str, int] = {}
    for index, label in enumerate(labels):
        if label is not None:
            first_indices.setdefault(label, index)
    integers = {label: int(match[1]) for label in first_indices if (match := _INTEGER.fullmatch(label))}
    spellings: dict[object, str] = {}
    for label, index in () if tree.is_legacy else first_indices.items():
        key = integers.get(label, unicodedata.normalize("NFKC", label).casefold().rstrip("."))
        if (previous := spellings.setdefault(key, label)) != label:
            raise InputError(
                f"{get_name(index)}: is {label!r} the class {previous!r}? Use one spelling for one class, "
                "or clearly different names for two."
            )
    if len(integers) == len(first_indices):
        return [None if label is None else integers[label] for label in labels]
    return [None if label == "-1" and not tree.is_legacy else label for label in labels]
