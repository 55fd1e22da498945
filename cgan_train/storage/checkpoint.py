"""The checkpoint file: tensors and plain data, enough to rebuild the generator and to resume its run."""

import hashlib
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn

from cgan_base.atomic import write_file_atomically
from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.lineage import Lineage
from cgan_data.loading.dataset import Dataset
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators import GENERATORS
from cgan_train.storage.migrations import FORMAT_VERSION, migrate_content
from cgan_train.storage.safe_load import read_tensors

ALL_CONDITIONS = "all conditions"
"""Replaces the class names in `run["collapsed"]` for a model without classes."""
_VERSION_KEY = "cgan_checkpoint"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    generator: nn.Module
    """The EMA generator, in eval mode."""
    architecture: Architecture
    classes: tuple[str, ...]
    fingerprint: str
    """The fingerprint of the training split."""
    run: dict[str, Any]
    """The preset, resolved settings, seed, budget and progress of the run."""
    training: dict[str, Any] | None = None
    """The state for resuming: the trained networks, their optimizers, and each process's random state."""
    split_rule: Any = None
    """How the held-out images were selected, as `Dataset.split_rule`. None is the 5% hash rule of formats 1 to 4."""
    training_hashes: np.ndarray | None = None
    """uint64 content hashes of this run's training images. Formats 1 to 4 did not store them."""
    lineage: Lineage = field(default_factory=Lineage)
    images_per_class: tuple[int, ...] | None = None
    """The number of training images of each label. It is None without classes, and in formats 1 to 5."""

    @property
    def progress(self) -> float:
        """The fraction of the budget that these weights were trained for."""
        return float(self.run.get("progress", 1))

    @property
    def collapse_message(self) -> str | None:
        """Describes the collapse, if these weights are collapsed or their run ended in collapse after them."""
        if names := self.run.get("collapsed"):
            scope = format_list(map(repr, names)) if self.classes else ALL_CONDITIONS
            return f"Training collapsed for {scope}: at step {self.run['step']:,} the images are nearly identical."
        if step := self.run.get("collapsed_at_step"):
            return f"Training collapsed by step {step:,}; these weights are from step {self.run['step']:,}, before it."
        return None

    def derive_lineage(self, dataset: Dataset) -> Lineage:
        """Return the lineage of a run that fine-tunes this checkpoint on `data`."""
        hashes = dataset.hashes if dataset.fingerprint == self.fingerprint else self.training_hashes
        seen_hashes = self.lineage.ancestor_hashes
        if hashes is not None:
            seen_hashes = np.union1d(seen_hashes, hashes)
        parent = {
            "fingerprint": self.fingerprint,
            "weights_sha256": self.compute_weights_hash(),
            "steps": self.run.get("step"),
        }
        return Lineage(
            ancestors=(*self.lineage.ancestors, parent),
            ancestor_hashes=np.setdiff1d(seen_hashes, dataset.hashes),
            is_complete=self.lineage.is_complete and hashes is not None,
        )

    def compute_weights_hash(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.generator.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        hashes = self.training_hashes
        content = {
            _VERSION_KEY: FORMAT_VERSION,
            "generator": dict(self.generator.state_dict()),
            "architecture": self.architecture.to_dict(),
            "classes": list(self.classes),
            "fingerprint": self.fingerprint,
            "run": self.run,
            "training": self.training,
            "split_rule": self.split_rule,
            "training_hashes": None if hashes is None else torch.tensor(hashes.view(np.int64)),
            "lineage": self.lineage.to_dict(),
            "images_per_class": self.images_per_class,
        }
        buffer = BytesIO()
        torch.save(content, buffer)
        write_file_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        return cls.from_content(path, read_tensors(path))

    @classmethod
    def from_content(cls, path: Path, content: object) -> "Checkpoint":
        if not is_checkpoint(content):
            raise InputError(f"{path} was not written by `cgan train`. Only `cgan export` accepts other checkpoints.")
        if content[_VERSION_KEY] > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {content[_VERSION_KEY]}; this cgan reads up to "
                f"{FORMAT_VERSION}. Upgrade cgan."
            )
        try:
            content = migrate_content(content, content[_VERSION_KEY])
            hashes, image_counts = content["training_hashes"], content["images_per_class"]
            architecture = Architecture.from_dict(content["architecture"])
            with torch.device("meta"):
                generator = GENERATORS[architecture.body](architecture)
            generator.load_state_dict(content["generator"], assign=True)
            return cls(
                generator=generator.eval(),
                architecture=architecture,
                classes=tuple(content["classes"]),
                fingerprint=content["fingerprint"],
                run=content["run"],
                training=content["training"],
                split_rule=content["split_rule"],
                training_hashes=None if hashes is None else hashes.numpy().view(np.uint64),
                lineage=Lineage.from_dict(content["lineage"]),
                images_per_class=None if image_counts is None else tuple(map(int, image_counts)),
            )
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is corrupt: its entries are inconsistent ({get_first_line(error)}).") from None


def is_checkpoint(content: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(content, dict) and isinstance(content.get(_VERSION_KEY), int)
