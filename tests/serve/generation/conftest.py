import numpy as np
import pytest
from PIL import Image

from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from tests.serve.generation.support import build_classifier
from tests.support.networks import replace_metadata


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class directories without a split, whose images are larger than those of `model` and not square."""
    directory, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, count in {"cat": 16, "dog": 8, "0": 4}.items():
        (directory / name).mkdir()
        for index in range(count):
            pixels = random.integers(0, 256, (4, 6, 3), np.uint8).repeat(6, axis=0).repeat(6, axis=1)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def photo_model(model, photos, tmp_path_factory):
    """`model`, with the record of a run on `photos` that held out a quarter: it trained on 12, 6 and 3 images."""
    rule, path = SplitRule(holdout=0.25), tmp_path_factory.mktemp("photo-model") / "model.onnx"
    fingerprint = load_dataset(photos, split_rule=rule, threads=1).fingerprint
    path.write_bytes(replace_metadata(model, fingerprint=fingerprint, split_rule=rule.to_dict()))
    return path


@pytest.fixture(scope="session")
def classifier(sampler, tmp_path_factory):
    return build_classifier(tmp_path_factory.mktemp("classifier") / "classifier.onnx", sampler)
