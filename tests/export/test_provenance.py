"""An exported model records how it was made, and nothing about the machine that made it."""

import json
from importlib.metadata import version

import numpy as np
import onnx
import pytest

from cgan_base.errors import InputError
from cgan_export import export
from cgan_export.sources.provenance import make_checkpoint_provenance
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.provenance import ENTRY_KEY, Ancestor, Provenance, read_provenance
from cgan_train import train
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.paths import ROOT, STORED


def test_fine_tuned_model_records_its_run_and_no_path(tmp_path):
    parent_path = STORED / "v6-counts.pt"
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 8), np.uint8)
    np.savez(tmp_path / "secret-data.npz", images=images, labels=["b"] * 2 + ["a"] * 7)
    options = {"steps": 2, "seed": 2**63 + 1, "holdout": 0, "threads": 1, "progress": False}
    path = export(train(tmp_path / "secret-data.npz", tmp_path / "secret-run", start_from=parent_path, **options)).path
    model, parent = ModelFile.read(path), Checkpoint.load(parent_path)
    assert read_provenance(model) == Provenance(
        cgan_version=version("cgan"),
        source="cgan",
        preset="default",
        seed=2**63 + 1,
        steps=2,
        progress=1.0,
        collapsed=False,
        training_images=9,
        images_per_class=(7, 2),
        lineage=(Ancestor(fingerprint=parent.fingerprint, weights_sha256=parent.compute_weights_hash(), steps=3),),
    )
    assert not [text for text in ("secret", "v6-counts", str(tmp_path), str(ROOT)) if text.encode() in model.content]
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(entries[ENTRY_KEY])[ENTRY_KEY]["steps"] == 2


def test_module_records_only_the_version(model):
    assert read_provenance(ModelFile.read(model)) == Provenance(cgan_version=version("cgan"), source="module")


def test_old_files_give_only_what_they_recorded():
    provenance = make_checkpoint_provenance(Checkpoint.load(STORED / "v3-unfinished.pt"))
    assert (provenance.preset, provenance.steps, provenance.images_per_class) == ("plain", 6, None)
    assert provenance.progress < 1
    assert read_provenance(ModelFile.read(STORED / "v5-fine-tuned.onnx")) is None
    assert read_provenance(ModelFile.read(STORED / "v6-counts.onnx")).images_per_class == (12, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": "many"}, "steps: Input should be a valid integer"),
        ({"lineage": [1]}, "lineage.0: "),
        ({"images_per_class": [1]}, "images_per_class has 1 values for 2 classes"),
    ],
)
def test_invalid_entry_is_rejected_and_unknown_key_is_ignored(changes, message):
    model, values = ModelFile.read(STORED / "v1-resnet.onnx"), {"cgan_version": "9", "source": "cgan", "later": 1}
    assert read_provenance(model.add_entry(ENTRY_KEY, values)).cgan_version == "9"
    with pytest.raises(InputError, match=f"invalid cgan.provenance entry: {message}"):
        read_provenance(model.add_entry(ENTRY_KEY, values | changes))
