"""Selection of the real training and test images."""

from dataclasses import replace

import numpy as np
import pytest

from cgan_data.loading.dataset import load_dataset
from cgan_eval.labeled.real_data import LabeledSubset
from cgan_eval.neighbors import compute_distinct_spacing, find_near_duplicates, find_neighbors
from cgan_eval.report.text import format_scores
from cgan_eval.splits import load_splits
from cgan_serve import InputError
from tests.eval.replay import CLASS_NAMES, add_noise, run_evaluation, save_dataset


@pytest.mark.parametrize("copy_count", [1, 2, 7])
def test_near_duplicates_are_found_across_reference_chunks(novel_images, monkeypatch, copy_count):
    monkeypatch.setattr("cgan_eval.neighbors._REFERENCE_CHUNK_SIZE", 13)
    images = novel_images[0]
    references = np.concatenate([add_noise(images[:20], 2, seed) for seed in range(copy_count)])
    assert find_near_duplicates(images[10:30], references).tolist() == [True] * 10 + [False] * 10
    assert (find_neighbors(images[:20], references)[1][:, 0] % 20).tolist() == list(range(20))
    assert compute_distinct_spacing(references).min() > 30


def test_unverified_split_requires_trust_split(ideal_model, model, data_path, tmp_path):
    arrays, train_only_path = dict(np.load(data_path)), tmp_path / "train.npz"
    np.savez(train_only_path, images=arrays["x_train"], labels=arrays["y_train"], classes=CLASS_NAMES)
    with pytest.raises(InputError, match=r"may have seen.*--trust-split"):
        run_evaluation(ideal_model, train_only_path)
    with pytest.raises(InputError, match="does not record"):
        run_evaluation(model, data_path)
    with pytest.raises(InputError, match="--classes"):
        run_evaluation(model, data_path, trust_split=True)
    scores = run_evaluation(ideal_model, train_only_path, trust_split=True, images=100)
    assert not scores.split_verified and "The test set is not verified" in format_scores(scores)


def test_training_images_are_excluded_from_test_set(ideal_model, data_path, tmp_path):
    arrays = dict(np.load(data_path))
    arrays["x_test"][:30] = arrays["x_train"][:30]
    np.savez(tmp_path / "leaky.npz", **arrays)
    scores = run_evaluation(ideal_model, tmp_path / "leaky.npz", images=100)
    assert (scores.held_out_duplicates, scores.utility.test_images) == (30, 90)
    assert "The test set excludes 30 held-out images" in format_scores(scores)


@pytest.mark.parametrize("options", [{}, {"max_side": 8}, {"size": 8}, {"size": 8, "holdout": 0.3}])
def test_training_split_comes_from_the_cache_entry_of_training(ideal_model, tmp_path, monkeypatch, options):
    monkeypatch.setenv("CGAN_CACHE", str(tmp_path / "cache"))
    with np.load(save_dataset(tmp_path / "source.npz", 40, 0)) as arrays:
        np.savez(data_path := tmp_path / "data.npz", images=arrays["x_train"], labels=arrays["y_train"])
    train = load_dataset(data_path, **options)
    metadata = replace(
        ideal_model.metadata,
        output=replace(ideal_model.metadata.output, shape=train.shape),
        fingerprint=train.fingerprint,
        split_rule=train.split_rule.to_dict(),
    )
    assert load_splits(data_path, metadata, None, False, False, 0).unverified_reason is None
    assert len(list((tmp_path / "cache/data").iterdir())) == 2  # The training split and the held-out split.


def test_subsample_keeps_all_images_of_rare_classes():
    labels, indices = np.repeat([0, 1, 2], [500, 7, 300]), np.arange(807)
    subset = LabeledSubset(indices, indices, labels).subsample(107, np.random.default_rng(0))
    assert np.bincount(subset.labels).tolist() == [50, 7, 50] and (labels[subset.images] == subset.labels).all()
