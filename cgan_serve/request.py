"""A request for images: its validation, and the model inputs that it stands for."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError, make_unknown_choice_error
from cgan_base.validation import resolve_seed, validate_int
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.model_file.noise import MAX_INDEX, NoiseRange, split_into_ranges

Labels = str | int | Iterable[str | int]
"""A string is a class name, and an integer is a label."""
Inputs = ArrayLike | Mapping[str, ArrayLike]
"""One array, or a mapping from the input's name to that array."""


class ImageRequest(NamedTuple):
    """Image i has the condition `conditions[i]` and the noise of (`seed`, `indices[i]`, `truncation`).

    The constructor validates nothing: `create_request` does that for a user's arguments.
    """

    conditions: np.ndarray
    """int64 labels [N], or the model's other second input."""
    indices: range | np.ndarray
    """N indices: an integer array, or a range with step 1."""
    seed: int | None = None
    truncation: float | None = None
    """As `Noise.resolve_truncation` returns it, so None means no truncation."""
    z: np.ndarray | None = None
    """The caller's noise, float32 [N, z_dim], which replaces the generated noise."""

    def select_rows(self, rows: slice) -> "ImageRequest":
        z = None if self.z is None else self.z[rows]
        return ImageRequest(self.conditions[rows], self.indices[rows], self.seed, self.truncation, z)

    def get_noise_ranges(self) -> list[NoiseRange]:
        assert self.seed is not None
        if isinstance(self.indices, range):
            return [NoiseRange(self.seed, self.indices.start, len(self.indices), self.truncation)]
        return split_into_ranges(self.seed, self.indices, self.truncation)


def build_model_inputs(metadata: Metadata, requests: Sequence[ImageRequest]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated z and conditions of `requests`. Adjacent seeded requests share one noise computation."""
    z_arrays = []
    for is_seeded, group in groupby(requests, lambda request: request.z is None):
        if is_seeded:
            z_arrays.append(metadata.generate_z([item for request in group for item in request.get_noise_ranges()]))
        else:
            z_arrays.extend(request.z for request in group if request.z is not None)
    z = z_arrays[0] if len(z_arrays) == 1 else np.concatenate(z_arrays)
    return z, np.concatenate([request.conditions for request in requests])


def create_request(
    metadata: Metadata,
    labels: Labels | None = None,
    *,
    seed: int | None = None,
    start: int = 0,
    truncation: float | None = None,
    z: ArrayLike | None = None,
    inputs: Inputs | None = None,
) -> ImageRequest:
    """Validate the arguments of `Sampler.sample` and fill in their defaults."""
    conditions = resolve_conditions(metadata, labels, inputs)
    count = len(conditions)
    if z is None:
        seed, start, _, truncation = resolve_noise_range(metadata, count, seed, start, truncation)
        return ImageRequest(conditions, range(start, start + count), seed, truncation)
    if seed is not None or start or truncation is not None:
        raise InputError("z replaces the generated noise, so it cannot be combined with seed, start or truncation.")
    return ImageRequest(conditions, range(count), z=_validate_z(z, [count, metadata.z_dim]))


def resolve_noise_range(
    metadata: Metadata, count: int, seed: int | None, start: int, truncation: float | None
) -> NoiseRange:
    """Validate the arguments that select the noise of `count` images, and fill in their defaults."""
    start = validate_int("start", start, 0, MAX_INDEX - count)
    return NoiseRange(resolve_seed(seed), start, count, metadata.noise.resolve_truncation(truncation))


def resolve_conditions(metadata: Metadata, labels: Labels | None, inputs: Inputs | None) -> np.ndarray:
    """Return the model's validated second input, from `labels` if the model has classes and else from `inputs`."""
    condition = metadata.condition
    if condition is None and (labels is None or inputs is not None):
        raise InputError("This model takes classes or labels, and no other inputs.")
    if labels is not None:
        return resolve_labels(metadata, labels)
    assert condition is not None
    if inputs is None or (isinstance(inputs, Mapping) and list(inputs) != [condition.name]):
        raise InputError(f"This model needs one input, {condition.name}: {condition}.")
    return condition.validate(inputs[condition.name] if isinstance(inputs, Mapping) else inputs)


def require_classes(metadata: Metadata) -> None:
    if metadata.condition:
        raise InputError(f"This model has no classes. Its inputs (--input) are {metadata.condition}.")


def resolve_labels(metadata: Metadata, labels: Labels) -> np.ndarray:
    """Convert class names and labels to validated int64 labels [N]."""
    require_classes(metadata)
    return convert_to_labels(labels, metadata.label_by_class)


def convert_to_labels(labels: Labels, label_by_class: Mapping[str, int]) -> np.ndarray:
    """Like `resolve_labels`, for a mapping from each class name to its label."""
    if hasattr(labels, "__array__"):
        array = np.atleast_1d(np.asarray(labels))
        if array.ndim != 1:
            raise InputError(f"Labels must be a flat list, not an array of shape {list(array.shape)}.")
        if array.dtype.kind in "iu" and len(array) and array.min() >= 0 and array.max() < len(label_by_class):
            return array.astype(np.int64, copy=False)
        labels = array.tolist()
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Iterable):
        return np.array([_resolve_label(labels, label_by_class)], np.int64)
    return np.fromiter((_resolve_label(item, label_by_class) for item in labels), np.int64)


def _resolve_label(item: object, label_by_class: Mapping[str, int]) -> int:
    if isinstance(item, str):
        if item not in label_by_class:
            raise make_unknown_choice_error("class", item, label_by_class)
        return label_by_class[item]
    if not isinstance(item, int | np.integer) or isinstance(item, bool):
        raise InputError(f"Give a class as a string or a label as an integer, not {item!r}.")
    if not 0 <= item < len(label_by_class):
        raise InputError(f"Label {item} is out of range: this model's labels run from 0 to {len(label_by_class) - 1}.")
    return int(item)


def _validate_z(z: ArrayLike, expected_shape: list[int]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(z, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"z must be an array of numbers with shape {expected_shape}.") from None
    if list(array.shape) != expected_shape:
        raise InputError(f"z must have shape {expected_shape}, one row per image, not {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise InputError("z contains NaN or infinity.")
    return array
