"""The programs in examples/ and the documented DataLoader."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference
from tests.support.paths import ROOT
from tests.support.serving import decode_image

SAMPLE_SCRIPT = """
import { readFileSync } from "node:fs";
import { open } from "./generator.js";
const { path, names, z } = JSON.parse(readFileSync(0));
const generator = await open(readFileSync(path));
process.stdout.write((await generator.sample(names, Float32Array.from(z))).data);
"""


def test_batches_train_a_pytorch_classifier():
    output = subprocess.check_output([sys.executable, ROOT / "examples/train_classifier.py", "demo", "60"], text=True)
    assert float(output.split()[-1]) > 0.6


def test_interpolation_runs_from_one_seeds_images_to_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--seeds", "5", "6", "--steps", "3", "--out", str(tmp_path / "grid.png")])
    sampler = runpy.run_path(str(ROOT / "examples/interpolate.py"))["sampler"]
    first, middle, last = np.hsplit(decode_image((tmp_path / "grid.png").read_bytes()), 3)
    for column, seed in ((first, 5), (last, 6)):
        expected = np.vstack([sampler.sample(name, seed=seed)[0] for name in sampler.classes])
        assert get_max_pixel_difference(column, expected) <= 1 < get_max_pixel_difference(middle, expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_the_documented_data_loader_repeats_no_image_across_epochs(sampler, options):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sampling.md").read_text(encoding="utf-8"), re.DOTALL)
    namespace = {"sampler": sampler}
    exec(next(block for block in blocks if "DataLoader" in block), namespace)

    def load_two_epochs():
        torch.manual_seed(0)
        loader = DataLoader(namespace["Synthetic"](), batch_size=None, timeout=120 if options else 0, **options)
        return torch.cat([images for _ in range(2) for images, _ in islice(loader, 2)])

    images = load_two_epochs()
    assert len(images.unique(dim=0)) == len(images) == 4 * 256
    assert options or torch.equal(images, load_two_epochs())


@pytest.mark.skipif(not shutil.which("npm") and not os.environ.get("CI"), reason="npm is not on PATH")
def test_model_file_runs_in_onnxruntime_web(model, tmp_path):
    directory = shutil.copytree(
        ROOT / "examples/javascript", tmp_path / "js", ignore=shutil.ignore_patterns("node_modules")
    )
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--silent"], cwd=directory, check=True)
    demo = ROOT / "cgan_serve/models/fashion-mnist.onnx"
    assert decode_image(subprocess.check_output(["node", "sample.js", demo, "Bag", "Coat"], cwd=directory)).shape == (
        56,
        28,
        1,
    )
    (directory / "check.js").write_text(SAMPLE_SCRIPT)
    for path in (demo, model):
        sampler = Sampler(path)
        names = sampler.classes[::-1]
        z = np.random.default_rng(0).standard_normal((len(names), sampler.metadata.z_dim))
        request_body = json.dumps({"path": str(path), "names": names, "z": z.ravel().tolist()}).encode()
        pixels = np.frombuffer(
            subprocess.check_output(["node", "check.js"], cwd=directory, input=request_body), np.uint8
        )
        assert get_max_pixel_difference(pixels.reshape(-1, *sampler.metadata.shape), sampler.sample(names, z=z)) <= 1
