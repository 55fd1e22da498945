"""The inputs that the labeled and the paired evaluator share."""

from dataclasses import dataclass
from typing import Any

import torch

from cgan_eval.networks.pretrained import PretrainedNetwork
from cgan_eval.progress import Progress
from cgan_eval.splits import Splits
from cgan_serve.sampler import Sampler

MAX_PIXEL_BYTES = 2**30
"""Limits the memory of the test images, and by default that of the real training images."""


@dataclass(frozen=True, kw_only=True)
class EvaluationContext:
    sampler: Sampler
    splits: Splits
    max_training_images: int
    max_probe_images: int
    """Limits both the real training images and the test images that the pretrained network processes."""
    steps: int | None
    """The number of steps of each training run, or None for the default."""
    pretrained: PretrainedNetwork | None
    seed: int
    device: torch.device
    progress: Progress

    def get_base_fields(self) -> dict[str, Any]:
        """Return the fields of `BaseScores`."""
        return {
            "model_sha256": self.sampler.model.sha256,
            "seed": self.seed,
            "split_verified": self.splits.unverified_reason is None,
            "unverified_reason": self.splits.unverified_reason,
            "held_out_duplicates": self.splits.duplicate_count,
            "held_out_seen_by_ancestors": self.splits.ancestor_count,
        }
