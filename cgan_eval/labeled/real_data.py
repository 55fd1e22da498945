"""The real training and test images, with the model's labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_eval.splits import Splits
from cgan_serve.model_file.metadata import Metadata


@dataclass(frozen=True)
class LabeledSubset:
    """The images `source[indices]` and their `labels`. `source` may be a memory map that is larger than memory."""

    source: np.ndarray
    indices: np.ndarray
    labels: np.ndarray

    @cached_property
    def images(self) -> np.ndarray:
        return self.source[self.indices]

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, selection: np.ndarray) -> "LabeledSubset":
        """Return the subset that an index array or a boolean array selects, without reading its images."""
        return LabeledSubset(self.source, self.indices[selection], self.labels[selection])

    def subsample(self, max_count: int, rng: np.random.Generator) -> "LabeledSubset":
        """Return at most `max_count` images in random order. Images are dropped from the largest classes first."""
        order = rng.permutation(len(self))
        by_class = order[np.argsort(self.labels[order], kind="stable")]
        rank_in_class = np.empty(len(self), np.int64)
        rank_in_class[by_class] = np.arange(len(self)) - np.searchsorted(self.labels[by_class], self.labels[by_class])
        return self.select(rng.permutation(order[np.argsort(rank_in_class[order], kind="stable")[:max_count]]))


@dataclass(frozen=True, kw_only=True)
class RealData:
    train: LabeledSubset
    """The training images without exact duplicates."""
    test: LabeledSubset
    unseen_counts: np.ndarray
    """`Splits.unseen_counts`, indexed by the model's labels."""


def map_to_model_labels(splits: Splits, metadata: Metadata) -> RealData:
    """Match the data's classes to the model's by name, or by label if they were only renamed."""
    train, held_out = splits.train, splits.held_out
    label_by_name = {name: label for label, name in enumerate(metadata.classes)}
    if set(train.classes) == set(label_by_name):
        model_labels = np.array([label_by_name[name] for name in train.classes])
    elif train.fingerprint == metadata.fingerprint:
        model_labels = np.arange(len(label_by_name))
    else:
        unmatched_names = format_list(map(repr, sorted(set(train.classes) ^ set(label_by_name))))
        raise InputError(
            f"The classes {unmatched_names} are in the data or in the model, but not in both. Rename the data's "
            "classes with --classes."
        )
    distinct_indices = np.sort(np.unique(train.hashes, return_index=True)[1])
    return RealData(
        train=LabeledSubset(train.images, distinct_indices, model_labels[train.labels[distinct_indices]]),
        test=LabeledSubset(held_out.images, splits.test_indices, model_labels[held_out.labels[splits.test_indices]]),
        unseen_counts=splits.unseen_counts[np.argsort(model_labels)],
    )
