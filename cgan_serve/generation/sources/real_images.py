"""The real images of a dataset: the model's training images as it saw them, and the held-out images it never saw."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_base.log import logger
from cgan_data.classes import ClassSpec
from cgan_data.lineage import Lineage
from cgan_data.loading.dataset import Data, load_dataset
from cgan_data.loading.split import SplitRule, compute_fingerprint
from cgan_serve.generation.interleave import interleave_labels
from cgan_serve.model_file.metadata import Metadata


@dataclass(frozen=True, kw_only=True)
class RealImagesFingerprint:
    """Identifies the real images in a `GenerationSpec`. The field names are manifest keys."""

    train_counts: tuple[int, ...]
    test_counts: tuple[int, ...]
    sha256: str
    """Of the images' content hashes, in index order."""
    split_verified: bool
    """Whether the model file proves that training saw no test image."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "RealImagesFingerprint":
        counts: dict[str, Any] = {key: tuple(values[key]) for key in ("train_counts", "test_counts")}
        return cls(**values | counts)


@dataclass(frozen=True, kw_only=True)
class RealImages:
    """The image arrays may be memory maps. Each `order` selects the rows of its array that the dataset has."""

    train_images: np.ndarray
    train_order: np.ndarray
    test_images: np.ndarray
    test_order: np.ndarray
    fingerprint: RealImagesFingerprint

    def read_pixels(self, positions: np.ndarray) -> np.ndarray:
        """Return the images at `positions` of one split. The test positions follow the training positions."""
        if (positions < len(self.train_order)).all():
            return self.train_images[self.train_order[positions]]
        return self.test_images[self.test_order[positions - len(self.train_order)]]


def get_split_rule(metadata: Metadata) -> SplitRule:
    """A model that cgan did not train has no split rule of its own."""
    return SplitRule.from_dict(metadata.split_rule) if metadata.fingerprint else SplitRule()


def require_same_classes(data_classes: Sequence[str], model_classes: Sequence[str]) -> None:
    if unmatched_names := sorted(set(data_classes) ^ set(model_classes)):
        raise InputError(
            "The dataset and the model must have the same classes, but only one has "
            f"{format_list(map(repr, unmatched_names))}. If the dataset's labels are numbers, name them with --classes."
        )


def load_real_images(
    data: Data, metadata: Metadata, classes: ClassSpec | None, skip_damaged: bool, trust_split: bool, threads: int
) -> RealImages:
    """Raise if the model may have seen held-out images of `data`, unless `trust_split` is set."""
    load_split = partial(
        load_dataset,
        data,
        classes=classes,
        split_rule=get_split_rule(metadata),
        shape=metadata.shape,
        skip_damaged=skip_damaged,
        threads=threads,
    )
    train = load_split()
    require_same_classes(train.classes, metadata.classes)
    if train.synthetic_count:
        raise InputError(
            f"The dataset has {train.synthetic_count:,} synthetic training images, which include_real "
            "(--include-real) would mark as real. Pass a dataset of real images to --balance."
        )
    lineage = Lineage.from_model_metadata(metadata.lineage)
    model_labels = np.array([metadata.label_by_class[name] for name in train.classes])
    relabeled_fingerprint = compute_fingerprint(train.hashes, model_labels[train.labels])
    reason = lineage.get_unverified_reason(metadata.fingerprint, train.fingerprint, relabeled_fingerprint)
    if reason and not trust_split:
        remedy = (
            "Pass the data that it was trained on; or, if" if lineage.is_complete and metadata.fingerprint else "If"
        )
        raise InputError(
            f"The model {reason}, so it may have seen the images of the test split. {remedy} it has seen none of this "
            "data's held-out images, pass --trust-split."
        )
    held_out = load_split(held_out=True)
    unseen_rows = np.flatnonzero(~np.isin(held_out.hashes, np.concatenate([train.hashes, lineage.ancestor_hashes])))
    train_counts, train_order = _interleave_rows(model_labels[train.labels], len(model_labels))
    test_counts, unseen_order = _interleave_rows(model_labels[held_out.labels[unseen_rows]], len(model_labels))
    test_order = unseen_rows[unseen_order]
    _log_omissions(metadata.classes, test_counts, len(held_out.labels) - len(unseen_rows))
    if skip_damaged:
        for note in dict.fromkeys((*train.notes, *held_out.notes)):
            logger.warning(note)
    hashes = np.concatenate([train.hashes[train_order], held_out.hashes[test_order]]).astype("<u8")
    return RealImages(
        train_images=train.images,
        train_order=train_order,
        test_images=held_out.images,
        test_order=test_order,
        fingerprint=RealImagesFingerprint(
            train_counts=train_counts,
            test_counts=test_counts,
            sha256=hashlib.sha256(hashes.tobytes()).hexdigest(),
            split_verified=reason is None,
        ),
    )


def _interleave_rows(labels: np.ndarray, class_count: int) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the class counts, and the permutation of `labels` that has the order of `interleave_labels`."""
    counts, order = tuple(np.bincount(labels, minlength=class_count).tolist()), np.empty(len(labels), np.int64)
    if len(labels):
        order[np.argsort(interleave_labels(counts, 0, len(labels)), kind="stable")] = np.argsort(labels, kind="stable")
    return counts, order


def _log_omissions(classes: Sequence[str], test_counts: Sequence[int], seen_count: int) -> None:
    if seen_count:
        logger.warning(
            f"The test split omits {seen_count:,} held-out images that the model, or a run that it was fine-tuned "
            "from, also had as training images."
        )
    if not any(test_counts):
        logger.warning("There are no held-out images, so the dataset has no test split.")
    elif missing_names := [repr(name) for name, count in zip(classes, test_counts, strict=True) if not count]:
        logger.warning(f"The test split has no images of {format_list(missing_names)}.")
