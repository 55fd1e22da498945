"""Checkpoints of older formats load with every setting that the current format has."""

import pytest
import torch

from cgan_train.config.schema import parse_config
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.paths import STORED


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def test_migration_adds_every_missing_setting_and_keeps_stored_values(path):
    settings = Checkpoint.load(path).run["config"]
    assert parse_config(settings).model_dump() == settings
    assert torch.load(path)["run"]["config"].items() <= settings.items()
