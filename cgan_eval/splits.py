"""Loads the splits that a model was trained with, and excludes held-out images that it or an ancestor trained on."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cgan_base.errors import InputError
from cgan_data.classes import ClassSpec
from cgan_data.lineage import Lineage
from cgan_data.loading.dataset import Data, Dataset, load_dataset
from cgan_data.loading.split import SplitRule
from cgan_eval.neighbors import find_near_duplicates
from cgan_serve.model_file.metadata import Metadata

MIN_IMAGES = 4

_MAX_TEST_IMAGES_PER_CLASS = 2000  # Keeps the near-duplicate search linear in the number of training images.


@dataclass(frozen=True, kw_only=True)
class Splits:
    train: Dataset
    held_out: Dataset
    test_indices: np.ndarray
    """The held-out images to test on, in random order."""
    unseen_counts: np.ndarray
    """For each label, the held-out images that no run trained on, including near-duplicates of training images."""
    duplicate_count: int
    """Held-out images that are excluded as duplicates or near-duplicates of training images."""
    ancestor_count: int
    """Held-out images that are excluded because a run that the model was fine-tuned from trained on them."""
    unverified_reason: str | None
    """Why the model may still have seen test images; None if it provably has not."""


def load_splits(
    data: Data, metadata: Metadata, classes: ClassSpec | None, trust_split: bool, skip_damaged: bool, seed: int
) -> Splits:
    split_rule = SplitRule.from_dict(metadata.split_rule) if metadata.fingerprint else SplitRule()
    load_split = partial(
        load_dataset,
        data,
        classes=classes,
        split_rule=split_rule,
        shape=metadata.shape,
        condition=metadata.condition,
        skip_damaged=skip_damaged,
    )
    lineage = Lineage.from_model_metadata(metadata.lineage)
    train = load_split()
    reason = lineage.get_unverified_reason(metadata.fingerprint, train.fingerprint)
    if reason and not trust_split:
        remedy = "If" if train.fingerprint == metadata.fingerprint else "Pass the data that it was trained on; or, if"
        raise InputError(
            f"The model {reason}, so it may have seen this data's held-out images. {remedy} it has seen none of "
            "them, pass --trust-split."
        )
    held_out = load_split(held_out=True)
    # Hashes identify exact copies only. A resized or recompressed copy is found by comparison with the original.
    if not reason and (missing_count := np.setdiff1d(lineage.ancestor_hashes, held_out.hashes).size):
        reason = (
            f"was fine-tuned from runs that trained on {missing_count:,} images that this data lacks, so resized or "
            "recompressed copies of those cannot be detected"
        )

    is_duplicate = np.isin(held_out.hashes, train.hashes)
    is_ancestor_image = np.isin(held_out.hashes, lineage.ancestor_hashes) & ~is_duplicate
    is_unseen = ~is_duplicate & ~is_ancestor_image
    rng = np.random.default_rng(seed)
    test_indices, duplicate_count = [np.empty(0, np.int64)], int(is_duplicate.sum())
    for label in np.unique(held_out.labels[is_unseen]):
        is_in_class = held_out.labels == label
        indices = rng.permutation(np.flatnonzero(is_unseen & is_in_class))[:_MAX_TEST_IMAGES_PER_CLASS]
        seen_images = train.images[train.labels == label] if train.classes else train.images
        if (is_ancestor_image & is_in_class).any():
            seen_images = np.concatenate([seen_images, held_out.images[is_ancestor_image & is_in_class]])
        is_near_duplicate = find_near_duplicates(held_out.images[indices], seen_images)
        test_indices.append(indices[~is_near_duplicate])
        duplicate_count += int(is_near_duplicate.sum())
    splits = Splits(
        train=train,
        held_out=held_out,
        test_indices=rng.permutation(np.concatenate(test_indices)),
        unseen_counts=np.bincount(held_out.labels[is_unseen], minlength=len(train.classes)),
        duplicate_count=duplicate_count,
        ancestor_count=int(is_ancestor_image.sum()),
        unverified_reason=reason and f"the model {reason}",
    )
    _validate_sizes(splits)
    return splits


def describe_exclusions(duplicate_count: int, ancestor_count: int) -> str:
    """Return a phrase that counts the excluded held-out images, or "" if there are none."""
    counts = {
        "duplicates or near-duplicates of training images": duplicate_count,
        "training images of a run that the model was fine-tuned from": ancestor_count,
    }
    return " and ".join(f"{count:,} held-out images that are {kind}" for kind, count in counts.items() if count)


def _validate_sizes(splits: Splits) -> None:
    train_count, test_count = len(np.unique(splits.train.hashes)), len(splits.test_indices)
    if min(train_count, test_count) < MIN_IMAGES:
        exclusions = describe_exclusions(splits.duplicate_count, splits.ancestor_count)
        raise InputError(
            f"The data has {train_count:,} distinct training images and {test_count:,} test images"
            + (f", after excluding {exclusions}" if exclusions else "")
            + f". Scoring needs at least {MIN_IMAGES} of each: add images, put new ones under test/ beside train/, "
            "or train with a larger --holdout."
        )
