"""The training sets, the confidence intervals and the recommendation, for test outcomes that are constructed."""

import numpy as np
import pytest
from scipy.stats import bootstrap

from cgan_eval.metrics.bootstrap import estimate_mean
from cgan_eval.scores import LabeledUtility
from cgan_eval.utility.comparison import Outcomes, compare_training_sets
from cgan_eval.utility.recommendation import make_recommendation
from cgan_eval.utility.training_sets import build_training_sets

NAMES, TEST_LABELS = ["common", "rare"], np.repeat([0, 1], 500)


def build_sets(counts, max_images=1000):
    """Each image has one pixel, which is its label, plus 100 if it is synthetic."""
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1], counts))
    return build_training_sets(
        labels.reshape(-1, 1, 1, 1), labels, lambda label, count: np.full((count, 1, 1, 1), 100 + label), max_images
    )


def compare(real, mixed, oversampled=None):
    """Each argument has, for each run, the recalls of the two classes."""

    def make_outcomes(runs):
        return np.array([np.concatenate([np.arange(500) < 500 * recall for recall in recalls]) for recalls in runs])

    recalls = {"real": real, "real_oversampled": oversampled or real, "real_and_synthetic": mixed, "synthetic": mixed}
    is_correct = {name: make_outcomes(runs) for name, runs in recalls.items()}
    outcomes = Outcomes(is_correct=is_correct, labels=TEST_LABELS, seed=0)
    return compare_training_sets(outcomes, build_sets([50, 10]), NAMES, "network")


def recommend(cnn, probe=None):
    return make_recommendation(LabeledUtility(**vars(cnn), steps=1, flips=[], pretrained=probe), NAMES)


@pytest.mark.parametrize(
    ("counts", "max_images", "expected"),
    [
        ([50, 10], 1000, {"real_oversampled": [50, 50, 0, 0], "real_and_synthetic": [50, 10, 0, 40]}),
        ([50, 10], 30, {"real_oversampled": [50, 30, 0, 0], "real_and_synthetic": [50, 10, 0, 20]}),
        ([50, 40], 1000, {"real_and_synthetic": [50, 40, 50, 40]}),
    ],
)
def test_training_sets_fill_rare_classes_or_double_balanced_ones(counts, max_images, expected):
    sets = build_sets(counts, max_images)
    pixels = sets.images.flatten()
    actual = {name: [(pixels[indices] == n).sum() for n in (0, 1, 100, 101)] for name, indices in sets.indices.items()}
    assert actual == {"real": [*counts, 0, 0], "synthetic": [0, 0, *counts]} | expected
    assert (pixels % 100 == sets.labels).all()
    assert (sets.labels[sets.indices["synthetic"]] == sets.labels[sets.indices["real"]]).all()


def test_paired_interval_matches_scipy():
    rng = np.random.default_rng(0)
    baseline = rng.random(600) < 0.7
    is_correct = baseline ^ (rng.random(600) < 0.1)
    expected = bootstrap((is_correct - baseline.astype(float),), np.mean, method="percentile", rng=rng)
    _, *interval = estimate_mean(is_correct[None], np.ones(600), 0, baseline[None])
    assert interval == pytest.approx(expected.confidence_interval, abs=0.004)


def test_consistent_gain_helps_and_names_the_class():
    result = recommend(compare([[0.9, 0.6]] * 3, [[0.9, 0.8]] * 3))
    assert result.verdict == "helps"
    assert "from 75.0% to 85.0% (+10.0 points" in result.recommendation
    assert "Recall rises for 'rare' (+20 points)." in result.recommendation


def test_gain_within_the_variation_between_runs_is_no_difference():
    assert compare([[0.9, 0.6]] * 3, [[0.9, 0.7]] * 3).verdict == "helps"
    assert compare([[0.9, 0.6]] * 3, [[0.9, 0.5], [0.9, 0.7], [0.9, 0.9]]).verdict == "no difference"


def test_synthetic_images_must_beat_oversampling():
    utility = compare([[0.9, 0.5]], [[0.9, 0.7]], oversampled=[[0.9, 0.7]])
    assert (utility.verdict, utility.baseline) == ("no difference", "real_oversampled")
    assert "and oversample the smaller classes." in recommend(utility).recommendation


def test_significant_but_small_change_counts_only_if_errors_are_rare():
    utility = compare([[0.8, 0.8]], [[0.8, 0.784]])
    assert utility.change.high < 0 and utility.verdict == "no difference"
    assert compare([[0.98, 0.98]], [[0.98, 0.964]]).verdict == "hurts"


@pytest.mark.parametrize(
    ("probe_real", "probe_mixed", "expected"), [(0.9, 0.9, "helps"), (0.9, 0.8, "hurts"), (0.6, 0.5, "helps")]
)
def test_measurable_change_decides_and_then_the_more_accurate_classifier(probe_real, probe_mixed, expected):
    result = recommend(compare([[0.6, 0.6]], [[0.7, 0.7]]), compare([[probe_real] * 2], [[probe_mixed] * 2]))
    assert result.verdict == expected
    assert ("disagree" in result.recommendation) == (probe_real != probe_mixed)
