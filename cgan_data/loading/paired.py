"""Decodes a paired dataset, in which each image has an input image, a mask or a vector instead of a label."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import ImageCondition, SpatialCondition
from cgan_data.formats.common.raw_dataset import RawDataset, RawSplit
from cgan_data.images import decoding
from cgan_data.images.parallel import map_image_files
from cgan_data.loading import condition_images, memmap, preprocess
from cgan_data.loading.preprocess import CONDITIONS_FILE, PIXELS_FILE, DecodedDataset, LoadOptions
from cgan_data.loading.split import SplitRule, compute_content_hash


def decode_paired_dataset(
    raw_dataset: RawDataset, options: LoadOptions, threads: int, directory: Path | None
) -> DecodedDataset:
    """The images determine the size and the split. Their conditions are resized and cropped in the same way."""
    dataset, condition = preprocess.decode_dataset(raw_dataset, options, threads, directory), options.condition
    raw_split = raw_dataset.held_out if options.held_out and raw_dataset.held_out else raw_dataset.train
    assert condition is not None
    if isinstance(condition, SpatialCondition):
        if not condition.shape:
            condition = _infer_shape(condition, raw_dataset.train, dataset, options.split_rule, threads)
        dataset = _add_spatial_conditions(dataset, condition, raw_split, options, threads, directory)
        conditions = dataset.conditions
    else:
        conditions = np.asarray(raw_split.conditions)[dataset.source_indices]
        if condition.shape:
            conditions = condition.select_columns(conditions, raw_dataset.columns)
    return replace(
        dataset,
        classes=(),
        hashes=dataset.hashes ^ np.fromiter(map(compute_content_hash, conditions), np.uint64, len(conditions)),
        condition=condition.fit(conditions, raw_dataset.columns),
        conditions=conditions,
    )


def _infer_shape(
    condition: SpatialCondition, train: RawSplit, dataset: DecodedDataset, rule: SplitRule, threads: int
) -> SpatialCondition:
    """The size is that of the images. Input images also have their own channel count and bit depth."""
    size = dataset.images.shape[1:3]
    if not isinstance(condition, ImageCondition):
        return replace(condition, shape=size)
    assert train.conditions is not None
    inputs = RawSplit(train.conditions, train.labels)
    (_, _, channels), depth = preprocess.infer_shape_and_bit_depth(inputs, threads)
    channels = preprocess.detect_channel_count(inputs, channels, depth, rule, threads)
    return replace(condition, shape=(*size, channels), depth=depth or condition.depth)


def _add_spatial_conditions(
    dataset: DecodedDataset,
    condition: SpatialCondition,
    raw_split: RawSplit,
    options: LoadOptions,
    threads: int,
    directory: Path | None,
) -> DecodedDataset:
    """Return `dataset` with its decoded conditions, and without the pairs whose condition file is corrupt."""
    file = directory / CONDITIONS_FILE if directory else None
    conditions = memmap.allocate_images(len(dataset.source_indices), condition.shape, file)
    is_readable, errors = _decode_into(
        conditions, condition, raw_split, dataset.source_indices, options.split_rule, threads
    )
    indices, notes = np.flatnonzero(is_readable), preprocess.check_decode_errors(errors, options.skip_damaged)
    if not len(indices) and not options.held_out:
        raise InputError(f"Every {condition.name} is unreadable: {format_list(errors, 3)}.")
    return replace(
        dataset,
        conditions=memmap.compact_in_place(conditions, indices, file),
        images=memmap.compact_in_place(dataset.images, indices, directory / PIXELS_FILE if directory else None),
        **{name: getattr(dataset, name)[indices] for name in ("labels", "hashes", "image_hashes", "source_indices")},
        notes=(*dataset.notes, *notes),
        inventory=(*dataset.inventory, *preprocess.make_unreadable_entries(errors)),
    )


def _decode_into(
    output: np.ndarray,
    condition: SpatialCondition,
    raw_split: RawSplit,
    indices: np.ndarray,
    rule: SplitRule,
    threads: int,
) -> tuple[np.ndarray, list[str]]:
    """Decode the conditions at `indices` of `raw_split` into `output`.

    Return a boolean array that is true where decoding succeeded, and one error message per corrupt file.
    """
    assert raw_split.conditions is not None
    count, output_indices = len(raw_split.labels), {index: i for i, index in enumerate(indices.tolist())}
    if isinstance(raw_split.images, np.ndarray):
        sizes = [raw_split.images.shape[1:3]] * count
    else:
        headers = map_image_files(decoding.inspect_image, raw_split.images, count, threads)
        sizes = [() if isinstance(header, str) else header[0][:2] for header in headers]
    is_readable, errors = np.zeros(len(indices), bool), []
    images = condition_images.decode_condition_images(
        condition, raw_split.conditions, count, threads, not rule.is_legacy
    )
    for index, image in enumerate(images):
        if isinstance(image, str):
            errors.append(image)
        elif index in output_indices:
            if not condition_images.have_same_aspect_ratio(image.original_size, sizes[index]):
                height, width = sizes[index]
                raise InputError(
                    f"{image.describe_size()} and its paired image {width}x{height}. Their aspect ratios must be equal."
                )
            output[output_indices[index]], is_readable[output_indices[index]] = image.array, True
    return is_readable, errors
