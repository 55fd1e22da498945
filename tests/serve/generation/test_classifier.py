"""`generate(classifier=..., min_confidence=...)`: soft labels and rejection sampling."""

import json
import pickle

import numpy as np
import pytest

from cgan_serve import InputError, Manifest, generate
from cgan_serve.generation.output.transaction import OutputTransaction
from cgan_serve.generation.sources import rejection
from cgan_serve.generation.sources.classifier import Classifier
from tests.serve.generation.support import build_classifier, classify, read_split
from tests.support.networks import get_max_pixel_difference, read_directory_files
from tests.support.paths import STORED

OPTIONS = {"format": "npz", "seed": 1, "threads": 1}


def test_probabilities_are_in_the_models_label_order(model, sampler, tmp_path):
    path = build_classifier(tmp_path / "c.onnx", sampler, classes=["dog", "0", "cat"])
    assert generate(model, tmp_path / "out", n=40, classifier=path, **OPTIONS).rejected_count is None
    stored = read_split(tmp_path / "out", "npz", "train")
    assert list(stored) == ["image", "label", "probabilities"] and stored["probabilities"].dtype == np.float32
    assert get_max_pixel_difference(stored["image"], sampler.sample(stored["label"], seed=1)) <= 1
    assert np.allclose(stored["probabilities"], classify(path, stored["image"])[:, [2, 0, 1]], atol=1e-4)
    unpickled = pickle.loads(pickle.dumps(Classifier.read(path, sampler.metadata)))
    assert np.allclose(unpickled.classify(stored["image"]), stored["probabilities"], atol=1e-4)


def test_each_image_is_its_first_draw_that_passes(model, sampler, classifier, tmp_path):
    result = generate(model, tmp_path, counts="cat=9,0=4", classifier=classifier, min_confidence=0.5, **OPTIONS)
    stored, rejected_count = read_split(tmp_path, "npz", "train"), 0
    assert np.bincount(stored["label"]).tolist() == [9, 0, 4]
    for index, label in enumerate(stored["label"].tolist()):
        draws = (sampler.sample(label, seed=1, start=index + number * 2**32) for number in range(1000))
        number, image = next(item for item in enumerate(draws) if classify(classifier, item[1])[0, label] >= 0.5)
        assert get_max_pixel_difference(image[0], stored["image"][index]) <= 1
        rejected_count += number
    assert result.rejected_count == rejected_count > 0


def test_accepted_draws_do_not_depend_on_batches(model, sampler, tmp_path):
    """The logits differ by up to 0.06 between batch sizes, which would change some of the decisions."""
    path = build_classifier(tmp_path / "c.onnx", sampler, batch_bias=[0.001, -0.001, 0])
    options = {"n": 150, "classifier": path, "min_confidence": 0.4} | OPTIONS
    generate(model, tmp_path / "whole", **options)
    for index in range(3):
        generate(model, tmp_path / "shards", shard=(index, 3), part_size=13, **options | {"threads": 2})
    whole, shards = (read_split(tmp_path / name, "npz", "train")["image"] for name in ("whole", "shards"))
    assert get_max_pixel_difference(whole, shards) <= 1
    assert get_max_pixel_difference(Manifest.read(tmp_path / "shards").remake(model, 20, 60)[0], whole[20:80]) <= 1


@pytest.mark.parametrize("data_format", ["folder", "webdataset"])
def test_resumed_run_matches_uninterrupted_run(model, classifier, tmp_path, monkeypatch, data_format):
    options = {"n": 12, "part_size": 4, "classifier": classifier, "min_confidence": 0.4, "format": data_format}
    options |= {"threads": 1}
    write_part_checksum = OutputTransaction.write_part_checksum

    def interrupt_second_part(output, part, checksum):
        if part == 1:
            raise KeyboardInterrupt
        write_part_checksum(output, part, checksum)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputTransaction, "write_part_checksum", interrupt_second_part)
        generate(model, tmp_path / "out", **options)
    with pytest.raises(InputError, match="differs in: min confidence"):
        generate(model, tmp_path / "out", **options | {"min_confidence": 0.5})
    result = generate(model, tmp_path / "out", **options)
    generate(model, tmp_path / "uninterrupted", seed=result.seed, **options)
    assert result.generated_count == 8
    assert read_directory_files(tmp_path / "out") == read_directory_files(tmp_path / "uninterrupted")


def test_class_that_almost_never_passes_is_an_error(model, sampler, tmp_path, monkeypatch):
    options = {"classifier": build_classifier(tmp_path / "c.onnx", sampler, bias=[0, -20, 0]), "min_confidence": 0.5}
    with pytest.raises(InputError, match=r"min_confidence=0.5 .* for 'dog' \(0 of 500 draws[^,]*Lower it"):
        generate(model, tmp_path / "out", n=10**6, **options, **OPTIONS)
    assert not (tmp_path / "out").exists()
    assert generate(model, tmp_path / "without-dog", counts="cat=2", **options, **OPTIONS).complete

    monkeypatch.setattr(rejection, "_PROBE_PASSES", 0)
    monkeypatch.setattr(rejection, "_MAX_DRAWS", 50)
    with pytest.raises(InputError, match=r"'dog' \(0 of 50 draws"):
        generate(model, tmp_path / "out", n=3, **options, **OPTIONS)


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ({"shape": (8, 8, 3)}, r"takes images of shape \[8, 8, 3\], but the model generates \[16, 16, 3\]"),
        ({"classes": ["cat", "dog", "bird"]}, "only one has '0', 'bird'"),
        ({"classes": "cat"}, "needs the metadata key cgan.classes"),
        ({"last_operator": "Identity"}, "add a Softmax"),
        ({"bias": np.nan}, "sum to 1, not nan"),
    ],
)
def test_unsuitable_classifier_writes_nothing(model, sampler, tmp_path, defect, message):
    with pytest.raises(InputError, match=message):
        generate(model, tmp_path / "out", n=3, classifier=build_classifier(tmp_path / "c.onnx", sampler, **defect))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_confidence": 0.5}, "requires a classifier"),
        ({"min_confidence": 90, "classifier": "c.onnx"}, "from 0 to 1, not 90"),
        ({"classifier": ""}, "must be the path"),
        ({"classifier": "missing.onnx"}, "Cannot read the classifier missing.onnx"),
        ({"classifier": STORED / "v1-plain.pt"}, "cannot load"),
        ({"classifier": STORED / "v1-resnet.onnx"}, "is not a classifier"),
        ({"include_real": True}, "--balance DATA"),
        ({"trust_split": True}, "requires include_real"),
        ({"model": STORED / "v3-mask.onnx", "classifier": "c.onnx"}, "has no classes"),
    ],
)
def test_invalid_options_write_nothing(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        generate(**{"model": model, "out": tmp_path / "out", "n": 3} | options)
    assert not list(tmp_path.iterdir())


def test_remake_rejects_corrupt_redraws(model, classifier, tmp_path):
    generate(model, tmp_path, n=3, classifier=classifier, min_confidence=0.4, **OPTIONS)
    manifest = json.loads((path := tmp_path / "manifest.json").read_text())
    del manifest["checksums"][0]["redraws"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="corrupt: redraws of part 0"):
        Manifest.read(tmp_path).remake(model, 0)
