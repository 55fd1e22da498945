"""Runs the programs and the commands of docs/tutorial.md. A small model takes the place of training and export."""

import re
import shlex
import sys
from pathlib import Path

import torch
import typer.main
from PIL import Image
from typer.testing import CliRunner

from cgan_cli.main import app
from cgan_data.loading.dataset import load_dataset
from tests.eval.replay import make_images
from tests.support.networks import replace_metadata
from tests.support.paths import ROOT

TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
EXTRA_ARGUMENTS = {"eval": ["--steps", "10", "--threads", "1"], "generate": ["--threads", "1"]}


def test_pipeline_trains_a_classifier_on_real_and_synthetic_images(model, sampler, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for seed, (split, count) in enumerate({"train": 24, "test": 4}.items()):
        for label, name in enumerate(sampler.classes):
            (directory := Path("tomato", split, name)).mkdir(parents=True)
            for index, image in enumerate(make_images([label] * count, seed, side=24)):
                Image.fromarray(image).save(directory / f"{index}.jpg")
    make_imbalanced, train_classifier = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    exec(make_imbalanced, {})
    photos = load_dataset("photos", threads=1)
    Path("run").mkdir()
    record = {"fingerprint": photos.fingerprint, "split_rule": photos.split_rule.to_dict()}
    Path("run/ckpt.onnx").write_bytes(replace_metadata(model, **record))

    outputs = {}
    for command, *arguments in map(shlex.split, re.findall(r"^cgan (.*)", "".join(TUTORIAL.split("```")[1::2]), re.M)):
        if command in ("train", "export"):
            typer.main.get_command(app).commands[command].make_context(command, arguments)  # Raises on a usage error.
        else:
            result = CliRunner().invoke(app, [command, *arguments, *EXTRA_ARGUMENTS.get(command, [])])
            assert result.exit_code == 0, result.exception
            outputs[command] = result.stdout
    assert re.match(r"Recommendation: (.*)\.\n", outputs["eval"])[1] in TUTORIAL
    assert "train: 64 real, and 8 synthetic" in outputs["generate"]

    monkeypatch.setattr(sys, "argv", ["train_classifier.py", "2"])
    exec(train_classifier, namespace := {})
    assert namespace["splits"].num_rows == {"train": 72, "test": 12} and len(namespace["real_images"]) == 64
    assert namespace["splits"]["test"][0]["image"].shape == (3, 16, 16)
    assert len(re.findall(r"balanced accuracy [01]\.\d{3}", capsys.readouterr().out)) == 2
    namespace["model"].load_state_dict(torch.load("classifier.pt"))
