"""The output and the exit status of `cgan eval`."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import confusion_matrix

from cgan_cli.main import main
from cgan_eval import evaluate
from cgan_serve import InputError, Sampler
from tests.eval.replay import CLASS_NAMES
from tests.support.paths import ROOT


@pytest.fixture
def run_eval(monkeypatch, capsys):
    """Runs the command in this process, checks its exit status and returns the captured output."""

    def run_command(*arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["cgan", "eval", "--threads=1", "--steps=10", *map(str, arguments)])
        try:
            main()
            status = 0
        except SystemExit as error:
            status = error.code or 0
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output

    return run_command


def test_labeled_check_prints_json_and_writes_html(run_eval, build_model, novel_images, data_path, tmp_path):
    model_path, report_path = tmp_path / "m.onnx", tmp_path / "r.html"
    model_path.write_bytes(build_model([novel_images[0][:1], *novel_images[1:]], data_path).content)
    arguments = [model_path, data_path, "--images", 100, "--report", report_path]
    output = run_eval(*arguments, "--json", "--check", "--min-utility=0.01", expected_status=1)
    assert next(iter(json.loads(output.out))) == "recommendation" and "--min-utility" not in output.err
    assert "Training the CNN, run 1: real + synthetic\n" in output.err
    assert not json.loads(output.out)["passed"] and "'<b>x</b>': collapsed" in output.err
    page = report_path.read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page
    assert "://" not in page and page.count("data:image/png") == 9
    with pytest.raises(InputError, match="--force"):
        evaluate(model_path, data_path, report=report_path)
    output = run_eval(*arguments, "--force", "--min-utility=5", expected_status=1)
    assert output.out.startswith("Recommendation: The synthetic data") and "below --min-utility 5." in output.err


def test_saved_classifier_runs_in_onnxruntime(run_eval, ideal_model, data_path, tmp_path):
    (model_path := tmp_path / "m.onnx").write_bytes(ideal_model.content)
    path = tmp_path / "new" / "classifier.onnx"
    scores = json.loads(run_eval(model_path, data_path, "--images=100", "--json", "--save-classifier", path).out)
    session, arrays = onnxruntime.InferenceSession(path), np.load(data_path)
    (probabilities,) = session.run(["probabilities"], {"image": arrays["x_test"]})
    assert probabilities.dtype == np.float32 and np.allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert confusion_matrix(arrays["y_test"], probabilities.argmax(axis=1)).tolist() == scores["real_confusion"]
    assert np.allclose(session.run(None, {"image": arrays["x_test"][:1]})[0], probabilities[:1], atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["cgan.classes"]) == list(CLASS_NAMES)
    assert list(path.parent.iterdir()) == [path] and b".py" not in path.read_bytes()
    assert "missing does not exist" in run_eval(model_path, "missing", "--save-classifier", path, expected_status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--save-classifier=c.pt", "ends in .onnx"),
        ("--save-classifier=m.onnx --force", "the model that is being evaluated"),
        ("--save-classifier=other.onnx", "already exists"),
        ("--save-classifier=other.onnx/c.onnx", "not a writable directory"),
        ("--min-utility=nan", "finite number"),
        ("--steps=0", "steps must be"),
    ],
)
def test_bad_options_are_rejected_before_data_is_read(run_eval, ideal_model, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(ideal_model.content)
    (tmp_path / "other.onnx").write_text("not a classifier")
    assert message in run_eval("m.onnx", "missing", *options.split(), expected_status=2).err


def test_paired_check_prints_text_and_names_remedy(run_eval, tmp_path):
    sampler = Sampler(model_path := ROOT / "tests/stored/v3-vector.onnx")
    vectors = sampler.metadata.condition.make_dummy_inputs(25)
    images = np.random.default_rng(0).integers(0, 256, (25, *sampler.metadata.shape), np.uint8)
    np.savez(tmp_path / "train.npz", images=images[5:], vectors=vectors[5:])
    np.savez(tmp_path / "test.npz", images=images[:5], vectors=vectors[:5])
    output = run_eval(model_path, tmp_path, "--trust-split", "--check", expected_status=1)
    assert "Utility" in output.out and "20 synthetic pairs" in output.out
    assert 'Could not test the model for "ignores its condition": too few held-out pairs (5;' in output.out
    assert "could not judge the model: add real pairs" in output.err
