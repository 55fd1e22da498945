"""Selects the held-out images of a dataset that has no split, using only the content of the images."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np

from cgan_base.errors import InputError
from cgan_data.loading.near_duplicates import group_near_duplicates

MIN_HELD_OUT_COUNT = 10
"""Evaluation needs this many held-out images of a class, and as many training images."""

_VERSION = 2
_BASE_THRESHOLD = int(0.05 * 2**64)
_SMALL_CLASS_THRESHOLD, _SMALL_CLASS_COUNT = 2**64 // 4, 20


@dataclass(frozen=True, kw_only=True)
class SplitRule:
    """How a run derives its training images from the data. A run stores it, to get the same images again."""

    version: int = _VERSION
    """Version 1 holds out 5% by hash, recognizes fewer layouts, and has no color management or grey detection."""
    holdout: float | None = None
    """The fraction of each class to hold out, or None for enough to evaluate the class."""

    def __post_init__(self) -> None:
        if self.version not in range(1, _VERSION + 1):
            raise InputError(f"The split rule has version {self.version!r}; this cgan reads up to {_VERSION}.")
        if self.holdout is not None:
            if not isinstance(self.holdout, Real) or not 0 <= self.holdout < 1:
                raise InputError(
                    f"holdout (--holdout) must be a fraction of at least 0 and less than 1, not {self.holdout!r}."
                )
            object.__setattr__(self, "holdout", float(self.holdout))

    @property
    def is_legacy(self) -> bool:
        return self.version == 1

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any] | None) -> "SplitRule":
        """A run that stored no rule used version 1."""
        try:
            return cls(version=1) if values is None else cls(version=values["version"], holdout=values["holdout"])
        except (KeyError, TypeError):
            raise InputError(f"A split rule needs the keys version and holdout, but it is {values!r:.80}.") from None


def compute_content_hash(pixels: np.ndarray) -> int:
    """Return a 64-bit hash of `pixels`, which depends on neither the file name nor the training size."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8], "big")


def select_held_out(rule: SplitRule, hashes: np.ndarray, thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a boolean array that is true for held-out images. It does not depend on the order of the images.

    Each group of near-duplicates has a key, its largest hash, and is held out if that is below the threshold of every
    class in the group. Every class keeps at least one training image.
    """
    if rule.is_legacy:
        is_held_out = hashes < _BASE_THRESHOLD
        return is_held_out & np.isin(labels, labels[~is_held_out])
    if not len(labels):
        return np.zeros(0, bool)
    # Sorting by hash makes the grouping independent of the file order.
    distinct_hashes, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    smallest_labels = labels[first_indices]
    np.minimum.at(smallest_labels, inverse, labels)
    distinct_groups = group_near_duplicates(thumbnails[first_indices], smallest_labels)
    group_keys = np.zeros_like(distinct_hashes)
    np.maximum.at(group_keys, distinct_groups, distinct_hashes)
    groups = distinct_groups[inverse]
    keys = group_keys[groups]
    has_several_classes = np.isin(groups, groups[labels != smallest_labels[groups]])

    is_below_threshold = np.zeros(len(labels), bool)
    for indices in np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1]):
        if len(indices):
            class_keys = keys[indices]
            threshold = (
                _compute_default_threshold(np.unique(class_keys[~has_several_classes[indices]]))
                if rule.holdout is None
                else _compute_fraction_threshold(class_keys, rule.holdout)
            )
            is_below_threshold[indices] = class_keys < min(threshold, int(class_keys.max()))
    return ~np.isin(groups, groups[~is_below_threshold])


def _compute_default_threshold(sorted_keys: np.ndarray) -> int:
    """Select 25% of the groups, but at least 10 and at most 20; or 5% if that is more.

    The k-th smallest key can only decrease as groups are added, so new images move no training image to the held-out
    split. A class with too few groups to evaluate keeps 95% for training.
    """
    if len(sorted_keys) < 2 * MIN_HELD_OUT_COUNT:
        return _BASE_THRESHOLD
    minimum, maximum = (int(sorted_keys[count - 1]) + 1 for count in (MIN_HELD_OUT_COUNT, _SMALL_CLASS_COUNT))
    return max(_BASE_THRESHOLD, minimum, min(_SMALL_CLASS_THRESHOLD, maximum))


def _compute_fraction_threshold(keys: np.ndarray, fraction: float) -> int:
    count = round(fraction * len(keys))
    return int(np.sort(keys)[count - 1]) + 1 if count else 0


def compute_fingerprint(hashes: np.ndarray, labels: np.ndarray) -> str:
    """Return a hash of a set of labeled images that does not depend on their order."""
    order = np.lexsort((labels, hashes))
    return hashlib.sha256(hashes[order].astype("<u8").tobytes() + labels[order].astype("<i8").tobytes()).hexdigest()
