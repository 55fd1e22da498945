from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cgan_eval.networks.recipe import make_recipe
from tests.eval.replay import build_replay_model, make_images, save_dataset


@pytest.fixture(autouse=True)
def short_classifier_training(monkeypatch):
    monkeypatch.setattr(
        "cgan_eval.utility.measurement.make_recipe", lambda *arguments: replace(make_recipe(*arguments), width=8)
    )
    monkeypatch.setattr("cgan_eval.utility.measurement._MAX_RUNS", 1)
    monkeypatch.setattr("cgan_eval.labeled.per_class._MS_SSIM_PAIR_COUNT", 40)


@pytest.fixture(scope="session")
def data_path(tmp_path_factory):
    return save_dataset(tmp_path_factory.mktemp("real") / "real.npz", 150, 40)


@pytest.fixture(scope="session")
def novel_images():
    """For each label, images from the distribution of the real data that are not in it."""
    return [make_images(np.full(5000, label), 10 + label) for label in range(3)]


@pytest.fixture(scope="session")
def build_model(model):
    return partial(build_replay_model, template_path=model)


@pytest.fixture(scope="session")
def ideal_model(build_model, novel_images, data_path):
    return build_model(novel_images, data_path)
