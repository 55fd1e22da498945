"""Decodes a raw dataset to images of one shape, and selects the requested split."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cgan_base.errors import CganError, InputError, format_list
from cgan_data.conditions import Condition, parse_condition
from cgan_data.formats.common.raw_dataset import RawDataset, RawSplit
from cgan_data.images import decoding, transforms
from cgan_data.images.image_file import ImageFile
from cgan_data.images.parallel import map_image_files
from cgan_data.images.transforms import Shape
from cgan_data.loading import split
from cgan_data.loading.memmap import allocate_images, compact_in_place, open_memmap
from cgan_data.loading.near_duplicates import THUMBNAIL_LENGTH, make_thumbnail
from cgan_data.structure.inventory import EXAMPLE_COUNT, FILE, IGNORED, InventoryEntry

MIN_SIDE, MAX_SIDE = 8, 256
PIXELS_FILE, CONDITIONS_FILE = "pixels", "conditions"

_GREY_PROBE_COUNT = 16
_ARRAYS_FILE, _METADATA_FILE = "arrays.npz", "metadata.json"
_PER_IMAGE_FIELDS = ("labels", "hashes", "image_hashes", "source_indices", "conditions")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    held_out: bool
    size: int | None
    shape: Shape | None
    skip_damaged: bool
    condition: Condition | None
    split_rule: split.SplitRule
    max_side: int = MAX_SIDE
    is_holdout_explicit: bool = False
    """False if the fraction comes from a stored rule. It is then ignored if the data has its own split."""

    def with_shape(self, shape: Shape) -> "LoadOptions":
        """Return the options with which a model's commands load the same images, given their `shape`."""
        return replace(self, shape=shape, size=None, max_side=MAX_SIDE, is_holdout_explicit=False)


@dataclass(frozen=True, kw_only=True)
class DecodedDataset:
    images: np.ndarray
    """uint8 [N, H, W, C]."""
    labels: np.ndarray
    """int64 [N]."""
    hashes: np.ndarray
    """uint64 [N], the hash of each image before resizing, combined with that of its condition in paired data."""
    image_hashes: np.ndarray
    """uint64 [N], the hash of the image alone."""
    source_indices: np.ndarray
    """The index of each image in its `RawSplit`."""
    conditions: np.ndarray
    """Each image's label, or in paired data the array that `condition` describes."""
    classes: tuple[str, ...]
    native_shape: Shape
    """The most common shape before resizing."""
    resized_count: int
    """The number of decoded images that were resized or cropped."""
    has_own_split: bool
    """Whether the data has a test or validation split. If not, both splits were decoded, and `resized` counts both."""
    other_split_count: int
    """The number of images in the other split."""
    synthetic_count: int
    """The number of images in this split that the data marks as generated."""
    notes: tuple[str, ...]
    external_files: tuple[str, ...]
    inventory: tuple[InventoryEntry, ...]
    condition: Condition | None = None

    def save(self, directory: Path) -> None:
        """Write every field except the images and any spatial conditions, which are already in `directory`."""
        arrays = {
            name: getattr(self, name) for name in _PER_IMAGE_FIELDS if name != "conditions" or self.conditions.ndim < 3
        }
        np.savez(directory / _ARRAYS_FILE, **arrays)
        metadata = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in (*_PER_IMAGE_FIELDS, "images")}
        metadata |= {"shape": self.images.shape, "condition": self.condition and self.condition.to_dict()}
        (directory / _METADATA_FILE).write_text(json.dumps(metadata))

    @classmethod
    def load(cls, directory: Path) -> "DecodedDataset":
        stored = json.loads((directory / _METADATA_FILE).read_text())
        metadata = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
        metadata["inventory"] = tuple(InventoryEntry(*entry) for entry in stored["inventory"])
        shape, condition = metadata.pop("shape"), stored["condition"] and parse_condition(stored["condition"])
        with np.load(directory / _ARRAYS_FILE) as arrays:
            values = {
                "images": open_memmap(directory / PIXELS_FILE, shape),
                **arrays,
                **metadata,
                "condition": condition,
            }
        if "conditions" not in values:
            values["conditions"] = open_memmap(directory / CONDITIONS_FILE, (shape[0], *condition.shape))
        return cls(**values)


def decode_dataset(
    raw_dataset: RawDataset, options: LoadOptions, threads: int, directory: Path | None
) -> DecodedDataset:
    """Decode the pixels into a memory-mapped file in `directory`, or into memory if that is None."""
    _validate_dataset(raw_dataset, options)
    native_shape, depth = infer_shape_and_bit_depth(raw_dataset.train, threads)
    if options.shape is None:
        channels = detect_channel_count(raw_dataset.train, native_shape[2], depth, options.split_rule, threads)
        native_shape = (*native_shape[:2], channels)
    shape = options.shape or _compute_training_shape(native_shape, options)
    raw_split, other_split = raw_dataset.train, raw_dataset.held_out
    if options.held_out and other_split is not None:
        raw_split, other_split = other_split, raw_split
    file = directory / PIXELS_FILE if directory else None
    pixels = allocate_images(len(raw_split.labels), shape, file)
    selection = _decode_and_select(raw_dataset, raw_split, options, depth, threads, pixels)
    indices = selection.indices
    notes = [*raw_dataset.notes]
    if (marks := raw_dataset.train.is_synthetic) is not None and marks.any():
        notes.append(_describe_synthetic_images(marks, has_own_split=other_split is not None))
    if depth:
        notes.append(f"16-bit images are read as {depth}-bit, the smallest depth that represents their maximum value")
    unselected_count = len(raw_split.labels) - len(selection.errors) - len(indices)
    return DecodedDataset(
        images=compact_in_place(pixels, indices, file),
        source_indices=indices,
        conditions=raw_split.labels[indices],
        labels=raw_split.labels[indices],
        hashes=selection.hashes,
        image_hashes=selection.hashes,
        classes=raw_dataset.classes,
        native_shape=native_shape,
        resized_count=selection.resized_count,
        has_own_split=other_split is not None,
        other_split_count=unselected_count if other_split is None else len(other_split.labels),
        synthetic_count=0 if raw_split.is_synthetic is None else int(raw_split.is_synthetic[indices].sum()),
        notes=(*notes, *check_decode_errors(selection.errors, options.skip_damaged)),
        external_files=raw_dataset.external_files,
        inventory=(*raw_dataset.inventory, *make_unreadable_entries(selection.errors)),
    )


def _describe_synthetic_images(is_synthetic: np.ndarray, has_own_split: bool) -> str:
    if is_synthetic.all() and not has_own_split:
        return "All images are synthetic, including the held-out ones"
    return f"{is_synthetic.sum():,} training images are synthetic; only real images are held out"


def get_training_labels(raw_dataset: RawDataset, options: LoadOptions, threads: int) -> np.ndarray:
    """Return the labels that `decode_dataset` would. Images are decoded only if necessary, and never stored."""
    _validate_dataset(raw_dataset, options)
    if raw_dataset.held_out is not None and not options.skip_damaged:
        return raw_dataset.train.labels
    _, depth = infer_shape_and_bit_depth(raw_dataset.train, threads)
    selection = _decode_and_select(raw_dataset, raw_dataset.train, options, depth, threads, None)
    return raw_dataset.train.labels[selection.indices]


def _validate_dataset(raw_dataset: RawDataset, options: LoadOptions) -> None:
    if empty_labels := np.setdiff1d(np.arange(len(raw_dataset.classes)), raw_dataset.train.labels).tolist():
        names = format_list(repr(raw_dataset.classes[label]) for label in empty_labels)
        raise InputError(f"No training images were found for {names}.")
    if options.is_holdout_explicit and raw_dataset.held_out is not None:
        raise InputError(
            "holdout (--holdout) applies only to data without a test or validation split, but this data has one "
            f"of {len(raw_dataset.held_out.labels):,} images. Remove the option, or give only the train split."
        )


def check_decode_errors(errors: list[str], skip_damaged: bool) -> list[str]:
    """Raise if there are `errors`, unless `skip_damaged` is set. Return the summary's note on the skipped images."""
    if errors and not skip_damaged:
        raise InputError(
            f"Fix, convert or remove these unreadable images, or pass --skip-damaged: {format_list(errors, 100)}."
        )
    return [f"{len(errors):,} unreadable images are skipped: {format_list(errors, 100)}"] if errors else []


def make_unreadable_entries(errors: list[str]) -> list[InventoryEntry]:
    return [InventoryEntry(IGNORED, "unreadable", FILE, len(errors), errors[:EXAMPLE_COUNT])] if errors else []


def detect_channel_count(
    raw_split: RawSplit, stored_count: int, depth: int | None, rule: split.SplitRule, threads: int
) -> int:
    """Return 1 if every image is grey, even if it is stored as RGB. Color data is recognized by its first images."""
    if stored_count == 1 or rule.is_legacy:
        return stored_count
    if isinstance(raw_split.images, np.ndarray):
        return 1 if all(map(transforms.is_grey, raw_split.images)) else 3
    is_grey_file, first_files = partial(_is_grey_file, depth or 16), list(islice(raw_split.images, _GREY_PROBE_COUNT))
    for image_file in first_files:
        with suppress(*decoding.DECODE_ERRORS):
            if not is_grey_file(image_file):
                return 3
    return 3 if False in list(map_image_files(is_grey_file, raw_split.images, len(raw_split.labels), threads)) else 1


def _is_grey_file(depth: int, image_file: ImageFile) -> bool:
    return transforms.is_grey(decoding.decode(image_file, depth)[0])


def infer_shape_and_bit_depth(raw_split: RawSplit, threads: int) -> tuple[Shape, int | None]:
    """Return the most common size, with 3 channels if any image has them, and the depth of any 16-bit images."""
    if isinstance(raw_split.images, np.ndarray):
        _, height, width, channels = raw_split.images.shape
        return (height, width, channels), None
    sizes: Counter[tuple[int, int]] = Counter()
    channels, max_value = 1, -1
    for result in map_image_files(decoding.inspect_image, raw_split.images, len(raw_split.labels), threads):
        if not isinstance(result, str):  # Decoding reports all corrupt files at once.
            sizes[result[0][:2]] += 1
            channels, max_value = max(channels, result[0][2]), max(max_value, -1 if result[1] is None else result[1])
    (height, width), _ = (sizes or Counter([(MIN_SIDE, MIN_SIDE)])).most_common(1)[0]
    return (height, width, channels), decoding.infer_bit_depth(max_value) if max_value >= 0 else None


def _compute_training_shape(native_shape: Shape, options: LoadOptions) -> Shape:
    """Scale the longer side to `size`, or by default down to at most `max_side`."""
    height, width, channels = native_shape
    longer_side = max(height, width, 1)
    scale = (options.size or min(longer_side, options.max_side)) / longer_side
    shape = round(height * scale), round(width * scale), channels
    if min(shape[:2]) < MIN_SIDE:
        raise InputError(
            f"The images would be {transforms.describe_shape(shape)}. "
            f"Each side needs {MIN_SIDE} px or more: set --size."
        )
    return shape


class _DecodedImage(NamedTuple):
    pixels: np.ndarray | None
    content_hash: int
    thumbnail: np.ndarray | None
    is_resized: bool


class _Selection(NamedTuple):
    indices: np.ndarray
    """The indices of the readable images that belong to the requested split."""
    hashes: np.ndarray
    """The content hashes of those images."""
    resized_count: int
    errors: list[str]
    """One message per corrupt file."""


def _process_image(
    shape: Shape | None, depth: int, manage_color: bool, needs_thumbnail: bool, image: ImageFile | np.ndarray
) -> _DecodedImage:
    pixels, identity = (image, image) if isinstance(image, np.ndarray) else decoding.decode(image, depth, manage_color)
    return _DecodedImage(
        transforms.resize_and_center_crop(pixels, shape) if shape else None,
        split.compute_content_hash(identity),
        make_thumbnail(pixels) if needs_thumbnail else None,
        shape is not None and pixels.shape[:2] != shape[:2],
    )


def _decode_and_select(
    raw_dataset: RawDataset,
    raw_split: RawSplit,
    options: LoadOptions,
    depth: int | None,
    threads: int,
    output: np.ndarray | None,
) -> _Selection:
    """Decode `raw_split` into `output`, if that is given, and apply the split rule if the data has no split."""
    count, needs_split = len(raw_split.labels), raw_dataset.held_out is None
    shape = None if output is None else output.shape[1:]
    process = partial(_process_image, shape, depth or 16, not options.split_rule.is_legacy, needs_split)
    results: Iterator[_DecodedImage | str] = (
        map(process, raw_split.images)
        if isinstance(raw_split.images, np.ndarray)
        else map_image_files(process, raw_split.images, count, threads)
    )
    hashes, is_selected, resized_count, errors = np.zeros(count, np.uint64), np.zeros(count, bool), 0, []
    thumbnails = np.zeros((count if needs_split else 0, THUMBNAIL_LENGTH), np.uint8)
    try:
        for index, result in zip(range(count), results, strict=True):
            if isinstance(result, str):
                errors.append(result)
                continue
            hashes[index], is_selected[index] = result.content_hash, True
            resized_count += result.is_resized
            if output is not None:
                output[index] = result.pixels
            if result.thumbnail is not None:
                thumbnails[index] = result.thumbnail
    except ValueError as error:
        if isinstance(error, CganError):
            raise
        raise CganError("The data changed while it was being read. Run the command again.") from error
    check_decode_errors(errors, options.skip_damaged)
    if raw_split is raw_dataset.train and (
        unreadable_labels := np.setdiff1d(raw_split.labels, raw_split.labels[is_selected]).tolist()
    ):
        names = format_list(repr(raw_dataset.classes[label]) for label in unreadable_labels)
        raise InputError(f"Every image of {names} is unreadable.")
    indices = np.flatnonzero(is_selected)
    if needs_split:
        marks, is_held_out = raw_split.is_synthetic, np.zeros(count, bool)
        candidates = indices if marks is None or marks.all() else indices[~marks[indices]]
        is_held_out[candidates] = split.select_held_out(
            options.split_rule, hashes[candidates], thumbnails[candidates], raw_split.labels[candidates]
        )
        indices = indices[is_held_out[indices] == options.held_out]
    return _Selection(indices, hashes[indices], resized_count, errors)
