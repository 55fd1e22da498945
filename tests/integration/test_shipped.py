"""The files that ship with cgan, files of every released format, and the docs' examples."""

import re
from pathlib import Path

import numpy as np
import pytest

from cgan_export import export
from cgan_serve import Manifest, Sampler
from cgan_serve.model_file import noise
from cgan_serve.model_file.container import ModelFile
from cgan_serve.runtime.cuda.executor import CudaExecutor
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.networks import get_max_pixel_difference, run_to_pixels
from tests.support.paths import ROOT, STORED


def test_the_bundled_model_is_the_example_checkpoint():
    sampler, checkpoint = Sampler(), Checkpoint.load(ROOT / "examples/fashion-mnist.pt")
    assert sampler.classes == (ROOT / "examples/fashion-mnist-classes.txt").read_text().splitlines()
    assert len(sampler.model.content) < 3_000_000 and sampler.metadata.fingerprint == checkpoint.fingerprint
    labels = np.arange(50) % 10
    expected = run_to_pixels(
        checkpoint.generator, noise.generate_normal_noise(1, np.arange(50), sampler.metadata.z_dim), labels
    )
    assert get_max_pixel_difference(sampler.sample(labels, seed=1), expected) <= 1


@pytest.mark.parametrize("name", [path.name for path in sorted(STORED.glob("v[124567]-*.*")) if path.suffix != ".npy"])
def test_stored_files_still_give_their_images(name, tmp_path):
    """These files are never made again. A new format adds its own beside them."""
    path = STORED / name
    sampler = Sampler(path if path.suffix == ".onnx" else export(path, tmp_path / "m.onnx").path)
    assert (
        get_max_pixel_difference(sampler.sample(["a", "b", "b", "a"], seed=1), np.load(path.with_suffix(".npy"))) <= 1
    )


@pytest.mark.parametrize("kind", ["input", "mask", "vector"])
def test_stored_files_with_other_conditions_still_give_their_images(kind, tmp_path):
    stored = np.load(STORED / f"v3-{kind}.npz")
    for path in (STORED / f"v3-{kind}.onnx", export(STORED / f"v3-{kind}.pt", tmp_path / "m.onnx").path):
        assert get_max_pixel_difference(Sampler(path).sample(inputs=stored["inputs"], seed=1), stored["images"]) <= 1


def test_stored_reference_pixels_still_pass_the_gpu_check():
    model = ModelFile.read(STORED / "v5-fine-tuned.onnx")
    assert model.metadata.format_version == 3 and model.read_entry("cgan.reference", dict)
    assert CudaExecutor(model, 1, "cpu").note is None


def test_a_stored_data_set_with_inputs_still_opens():
    stored = np.load(STORED / "v2-set/train-00000.npz")
    images, masks = Manifest.read(STORED / "v2-set").remake(STORED / "v3-mask.onnx", 0, 6, stored["masks"][:3])
    assert get_max_pixel_difference(images, stored["images"]) <= 1 and np.array_equal(masks, stored["masks"])


def read_python_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    return "\n".join(examples)


def test_the_servers_examples_run(server):
    exec(read_python_examples("docs/server.md").replace(":8000", f":{server.port}"), {})


@pytest.mark.parametrize(
    "page", ["README.md", "docs/sampling.md", "docs/generate.md", "docs/export.md", "docs/model-file.md"]
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(Sampler().model.content)
    exec(read_python_examples(page), {"__name__": "example"})
