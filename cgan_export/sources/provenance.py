"""Collects the provenance that an export stores in the model file."""

from importlib.metadata import version
from typing import Any

from cgan_serve.model_file.provenance import CGAN_SOURCE, Ancestor, Provenance
from cgan_train.storage.checkpoint import Checkpoint


def make_provenance(source: str, **known_values: Any) -> Provenance:
    return Provenance(cgan_version=version("cgan"), source=source, **known_values)


def make_checkpoint_provenance(checkpoint: Checkpoint) -> Provenance:
    run, hashes = checkpoint.run, checkpoint.training_hashes
    return make_provenance(
        CGAN_SOURCE,
        preset=run.get("preset"),
        seed=run.get("seed"),
        steps=run.get("step"),
        progress=checkpoint.progress,
        collapsed=bool(run.get("collapsed")),
        training_images=None if hashes is None else len(hashes),
        images_per_class=checkpoint.images_per_class,
        lineage=tuple(
            Ancestor(
                fingerprint=ancestor.get("fingerprint"),
                weights_sha256=ancestor.get("weights_sha256"),
                steps=ancestor.get("steps"),
            )
            for ancestor in checkpoint.lineage.ancestors
        ),
    )
