"""Loads one split of a dataset, given as a path, arrays or a torch Dataset, as images of one shape."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_base.hardware import resolve_threads
from cgan_base.log import logger
from cgan_base.validation import validate_int
from cgan_data.classes import ClassSpec, rename_classes
from cgan_data.conditions import Condition
from cgan_data.formats import disks
from cgan_data.formats.arrays import Arrays, read_arrays, read_paired_arrays
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.torch_dataset import Indexable, read_indexable
from cgan_data.images import transforms
from cgan_data.images.transforms import Shape
from cgan_data.loading import readers, split
from cgan_data.loading.cache import load_or_decode, make_temp_directory
from cgan_data.loading.paired import decode_paired_dataset
from cgan_data.loading.preprocess import (
    MAX_SIDE,
    MIN_SIDE,
    DecodedDataset,
    LoadOptions,
    decode_dataset,
    get_training_labels,
)
from cgan_data.loading.split import SplitRule
from cgan_data.structure.file_tree import list_files
from cgan_data.structure.inventory import CONTAINER

Data = str | PathLike[str] | Arrays | Indexable


@dataclass(frozen=True, kw_only=True)
class Dataset(DecodedDataset):
    """One split of a dataset. `images` may be a read-only memory map that is larger than memory."""

    split_rule: SplitRule

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.images.shape
        return height, width, channels

    @cached_property
    def counts(self) -> list[int]:
        return np.bincount(self.labels, minlength=len(self.classes)).tolist()

    @cached_property
    def fingerprint(self) -> str:
        return split.compute_fingerprint(self.hashes, self.labels)

    def summary(self) -> str:
        """Describe a training split: its size, its classes or condition, and what was resized, ignored or assumed."""
        counts = format_list(f"{name!r} {count:,}" for name, count in zip(self.classes, self.counts, strict=False))
        shape = transforms.describe_shape(self.shape)
        lines = [
            f"{len(self.images):,} training images, {shape}; {self.other_split_count:,} held out",
            self._describe_condition() or f"{len(self.classes):,} classes: {counts}",
        ]
        if self.resized_count:
            splits = "training" if self.has_own_split else "training and held-out"
            lines.append(f"Resized and center-cropped to fit: {self.resized_count:,} of the {splits} images")
        return "\n".join([*lines, *(str(entry) for entry in self.inventory if entry.role != CONTAINER), *self.notes])

    def _describe_condition(self) -> str | None:
        if self.condition is None:
            return None
        details = format_list(self.condition.values or map(repr, self.condition.columns))
        return f"Conditioned on {self.condition}" + (f": {details}" if details else "")


def load_dataset(
    data: Data,
    *,
    size: int | None = None,
    max_side: int = MAX_SIDE,
    classes: ClassSpec | None = None,
    held_out: bool = False,
    holdout: float | None = None,
    split_rule: SplitRule | None = None,
    shape: Shape | None = None,
    condition: Condition | None = None,
    skip_damaged: bool = False,
    threads: int | None = None,
) -> Dataset:
    """Read the training split of `data`, or with `held_out` the split that training never sees.

    Images are resized to `shape` if that is given. Otherwise they get the training split's most common size, with the
    longer side scaled to `size`, or else down to `max_side`. `classes` replaces the class names, in label order.
    With a `condition`, the images have conditions instead of labels. Pass a model's condition, or one without a shape
    to select only the type. If the data has no test or validation split, the fraction `holdout` of each class is held
    out; by default, enough to evaluate the class. Pass a stored run's `split_rule` instead to get that run's split.
    """
    if size is not None:
        validate_int("size", size, MIN_SIDE, MAX_SIDE)
    if holdout is not None and split_rule is not None:
        raise InputError("Pass either holdout or split_rule, not both.")
    rule, thread_count = split_rule or SplitRule(holdout=holdout), resolve_threads(threads)
    options = LoadOptions(
        held_out=held_out,
        size=size,
        max_side=MAX_SIDE if size or shape else max_side,
        shape=shape,
        skip_damaged=skip_damaged,
        condition=condition,
        split_rule=rule,
        is_holdout_explicit=holdout is not None,
    )
    if condition and classes is not None:
        raise InputError(f"These images have {condition.noun} as conditions, so they have no classes to name.")
    decode = decode_paired_dataset if condition else decode_dataset
    if isinstance(path := _resolve_data(data, condition), RawDataset):
        decoded = decode(path, options, thread_count, None)
    else:
        tree = list_files(path, rule.is_legacy)

        def decode_into(directory: Path) -> DecodedDataset:
            with readers.open_dataset(tree, directory, condition) as raw_dataset:
                return decode(raw_dataset, options, thread_count, directory)

        decoded = load_or_decode(tree, options, decode_into)
        # Hidden files and cgan's output change without invalidating the cache, so their entries are not stored in it.
        decoded = replace(decoded, inventory=(*decoded.inventory, *tree.inventory.entries))
    if held_out and decoded.synthetic_count:
        logger.warning(
            f"The data has no real images, so its {decoded.synthetic_count:,} held-out images are synthetic. "
            "Scores on them do not predict scores on real images."
        )
    return Dataset(**vars(replace(decoded, classes=rename_classes(decoded.classes, classes))), split_rule=rule)


def count_training_images(
    data: Data,
    *,
    classes: ClassSpec | None = None,
    split_rule: SplitRule | None = None,
    skip_damaged: bool = False,
    threads: int | None = None,
) -> dict[str, int]:
    """Return each class's training image count, in label order, as `load_dataset` would, without storing images."""
    options = LoadOptions(
        held_out=False,
        size=None,
        shape=None,
        skip_damaged=skip_damaged,
        condition=None,
        split_rule=split_rule or SplitRule(),
    )
    with ExitStack() as stack:
        if not isinstance(raw_dataset := _resolve_data(data, None), RawDataset):
            tree = list_files(raw_dataset, options.split_rule.is_legacy)
            temp_directory = stack.enter_context(make_temp_directory())
            raw_dataset = stack.enter_context(readers.open_dataset(tree, Path(temp_directory)))
        names = rename_classes(raw_dataset.classes, classes)
        labels = get_training_labels(raw_dataset, options, resolve_threads(threads))
    return dict(zip(names, np.bincount(labels, minlength=len(names)).tolist(), strict=True))


def _resolve_data(data: Data, condition: Condition | None) -> Path | RawDataset:
    """Return the existing path that `data` names, or else its images, which are in memory."""
    if is_built_in(data) and not condition:
        return disks.generate_dataset()
    if isinstance(data, str | PathLike) and data != "":
        if not (path := Path(data)).exists():
            raise InputError(f"{path} does not exist.")
        return path
    if isinstance(data, tuple) and len(data) == 2:
        return read_paired_arrays(condition, data) if condition else read_arrays(data)
    if condition:
        raise InputError(f"Data must be a path or a tuple (images, {condition.array_names[0]}), not {data!r:.40}.")
    if isinstance(data, Indexable) and not isinstance(data, str | bytes | np.ndarray):
        return read_indexable(data)
    raise InputError(f"Data must be a path, a tuple (images, labels) or a torch Dataset, not {data!r:.40}.")


def is_built_in(data: Data) -> bool:
    """Whether `data` names the built-in dataset. An existing path of that name takes precedence."""
    return isinstance(data, str) and data == disks.NAME and not Path(data).exists()
