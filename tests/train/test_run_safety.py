"""The split rule and lineage that a run stores, and runs that must fail: collapse, a short budget, a full disk."""

import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from cgan_base.errors import CganError, InputError
from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from cgan_eval.splits import load_splits
from cgan_train import budget_check, train
from cgan_train.engine import trainer
from cgan_train.engine.step import Gan
from cgan_train.losses import StepLosses
from cgan_train.storage.checkpoint import Checkpoint
from tests.support import pairs
from tests.support.paths import STORED

SETTINGS = {"width": 4, "d_width": 4, "batch_size": 4}
IMAGES, LABELS = np.random.default_rng(0).integers(256, size=(120, 8, 8), dtype=np.uint8), np.arange(120) % 2


def train_briefly(data, run_directory, **options):
    defaults = {"steps": 1, "seed": 0, "threads": 1, "progress": False, "settings": SETTINGS}
    return train(data, run_directory, **defaults | options)


def save_splits(path, train_slice, test_slice):
    np.savez(
        path,
        x_train=IMAGES[train_slice],
        y_train=LABELS[train_slice],
        x_test=IMAGES[test_slice],
        y_test=LABELS[test_slice],
    )
    return path


@pytest.fixture
def load_run_splits(sampler):
    """Loads the splits that eval would use for a checkpoint's model, without the cost of an export."""

    def load_for_checkpoint(path, data, trust_split=False):
        checkpoint = Checkpoint.load(path)
        metadata = replace(
            sampler.metadata,
            output=replace(sampler.metadata.output, shape=checkpoint.architecture.shape),
            fingerprint=checkpoint.fingerprint,
            split_rule=checkpoint.split_rule,
            lineage=checkpoint.lineage.to_dict(),
        )
        return load_splits(data, metadata, None, trust_split, skip_damaged=False, seed=0)

    return load_for_checkpoint


def test_resuming_fine_tuning_and_eval_use_the_stored_holdout(tmp_path, load_run_splits):
    data = IMAGES, LABELS
    first = train_briefly(data, tmp_path / "first", holdout=0.5)
    assert train_briefly(data, tmp_path / "first") == first
    with pytest.raises(InputError, match=r"holdout \(stored 0.5, requested 0.2\)"):
        train_briefly(data, tmp_path / "first", holdout=0.2)
    second = train_briefly(data, tmp_path / "second", start_from=first)
    splits = load_run_splits(second, data)
    assert (len(splits.train.labels), len(splits.test_indices), splits.unverified_reason) == (60, 60, None)
    data_with_test_split = save_splits(tmp_path / "data.npz", slice(0, 20), slice(20, 40))
    third = train_briefly(data_with_test_split, tmp_path / "third", start_from=second)
    assert len(Checkpoint.load(third).training_hashes) == 20


def test_eval_excludes_the_training_images_of_every_ancestor(tmp_path, load_run_splits):
    checkpoint = None
    for index in range(3):
        data = save_splits(tmp_path / f"{index}.npz", slice(20 * index, 20 * index + 20), slice(100, 120))
        checkpoint = train_briefly(data, tmp_path / f"run{index}", start_from=checkpoint)
    assert len(Checkpoint.load(checkpoint).lineage.ancestors) == 2

    splits = load_run_splits(checkpoint, save_splits(tmp_path / "all.npz", slice(40, 60), np.r_[:40, 100:120]))
    assert (splits.ancestor_count, splits.unverified_reason) == (40, None)
    assert sorted(splits.test_indices) == list(range(40, 60))
    assert "40 images that this data lacks" in load_run_splits(checkpoint, data).unverified_reason
    with pytest.raises(InputError, match=r"0 test images, after excluding 20 held-out .* fine-tuned from"):
        load_run_splits(checkpoint, save_splits(tmp_path / "seen.npz", slice(40, 60), slice(0, 20)))


def test_ancestor_without_recorded_images_needs_trust_split(tmp_path, load_run_splits):
    data = save_splits(tmp_path / "data.npz", slice(0, 20), slice(20, 40))
    checkpoint = train_briefly(data, tmp_path / "run", start_from=STORED / "v3-unfinished.pt")
    assert SplitRule.from_dict(Checkpoint.load(checkpoint).split_rule).version == 1
    with pytest.raises(InputError, match=r"format 4 or older.*--trust-split"):
        load_run_splits(checkpoint, data)
    assert "format 4" in load_run_splits(checkpoint, data, trust_split=True).unverified_reason


def test_fine_tuned_format_4_checkpoint_has_an_incomplete_lineage():
    content = torch.load(STORED / "v4-default.pt")
    assert Checkpoint.from_content(Path(), content).lineage.is_complete
    content["run"]["source"] = "0" * 64
    assert not Checkpoint.from_content(Path(), content).lineage.is_complete


def test_stored_format_5_checkpoint_keeps_its_split_rule_and_lineage():
    checkpoint = Checkpoint.load(STORED / "v5-fine-tuned.pt")
    assert SplitRule.from_dict(checkpoint.split_rule) == SplitRule(version=2, holdout=0.5)
    assert (len(checkpoint.training_hashes), len(checkpoint.lineage.ancestor_hashes)) == (20, 20)
    assert checkpoint.lineage.is_complete and [run["steps"] for run in checkpoint.lineage.ancestors] == [3]


@pytest.mark.parametrize("condition_name", ["label", *pairs.PRESETS])
def test_collapsed_run_raises_also_when_repeated(tmp_path, monkeypatch, condition_name):
    def zero_weights(gan, batches, progress):
        for parameter in gan.generator.parameters():
            parameter.data.zero_()
        return StepLosses(1, 1, 0, 0)

    monkeypatch.setattr(Gan, "step", zero_weights)
    images, conditions = pairs.make_box_dataset(12)
    options = {"preset": pairs.PRESETS.get(condition_name), "settings": SETTINGS | {"ema": 0}}
    for _ in range(2):
        with pytest.raises(CganError, match=r"collapsed for ('0', '1'|all conditions): at step 1"):
            train_briefly((images, conditions.get(condition_name, LABELS[:12])), tmp_path, **options)
    assert "collapsed" in Checkpoint.load(tmp_path / "ckpt.pt").collapse_message


def test_budget_with_too_few_steps_is_rejected_before_anything_is_written(tmp_path, monkeypatch):
    data = IMAGES[:8].repeat(16, axis=1).repeat(16, axis=2), LABELS[:8]
    with pytest.raises(InputError, match="allows only about 1 steps on 64x64"):
        train_briefly(data, tmp_path / "run", steps=None, minutes=1e-9)
    monkeypatch.setattr(budget_check, "measure_step_seconds", lambda *_: 1.5)
    with pytest.raises(InputError, match=r"about 80 steps.*Use --size 32 or --minutes 25 for about 1,000 steps"):
        train_briefly(data, tmp_path / "run", steps=None, minutes=2, size=128)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def uninterrupted_hash(tmp_path_factory):
    return Checkpoint.load(
        train_briefly((IMAGES, LABELS), tmp_path_factory.mktemp("run"), steps=4)
    ).compute_weights_hash()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("pattern", ["losses.csv", "tensorboard/events.*"])
def test_full_disk_saves_the_current_step_and_resumes(tmp_path, monkeypatch, uninterrupted_hash, pattern):
    def redirect_to_full_device(checkpoint):
        if checkpoint.run["step"] == 1:
            (path,) = tmp_path.glob(pattern)
            path.unlink()
            path.symlink_to("/dev/full")

    monkeypatch.setattr(trainer, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(CganError, match=r"No space left on device\. .*ckpt.pt contains step 2\. .*same command"):
        train_briefly((IMAGES, LABELS), tmp_path, steps=4, on_save=redirect_to_full_device)
    (tmp_path / "losses.csv").unlink()
    shutil.rmtree(tmp_path / "tensorboard")
    assert (
        Checkpoint.load(train_briefly((IMAGES, LABELS), tmp_path, steps=4)).compute_weights_hash() == uninterrupted_hash
    )


def test_failed_checkpoint_write_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(trainer, "_MIN_SECONDS_BETWEEN_SAVES", 0)
    try:
        with pytest.raises(CganError, match=r"File too large\. .*ckpt.pt contains step 1\."):
            train_briefly(
                (IMAGES, LABELS),
                tmp_path,
                steps=4,
                on_save=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])),
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    checkpoint = Checkpoint.load(tmp_path / "ckpt.pt")
    assert checkpoint.run["step"] == 1 and checkpoint.fingerprint == load_dataset((IMAGES, LABELS)).fingerprint
    assert not list(tmp_path.rglob("*.partial"))
