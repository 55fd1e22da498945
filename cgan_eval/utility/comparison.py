"""Compares the test results of one classifier's training sets, and decides whether synthetic images help it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cgan_data.loading.split import MIN_HELD_OUT_COUNT
from cgan_eval.metrics.bootstrap import estimate_mean
from cgan_eval.scores import (
    HELPS,
    HURTS,
    NO_DIFFERENCE,
    REAL,
    REAL_AND_SYNTHETIC,
    REAL_OVERSAMPLED,
    SYNTHETIC,
    ClassifierUtility,
    Estimate,
    TrainingSetScores,
)
from cgan_eval.utility.training_sets import TrainingSets

_MIN_CHANGE, _MIN_CHANGE_OF_ERROR_RATE = 0.01, 0.1


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    is_correct: dict[str, np.ndarray]
    """For each training set, a boolean array [runs, test images]."""
    labels: np.ndarray
    seed: int

    def get_baseline(self) -> str:
        """Return the better of the training sets that have only real images."""
        return max((name for name in (REAL, REAL_OVERSAMPLED) if name in self.is_correct), key=self._get_mean_recall)

    def estimate_recall(self, name: str, baseline: str | None = None, label: int | None = None) -> Estimate:
        """Estimate the recall of class `label`, or by default the mean recall, minus that of any `baseline`."""
        selection = slice(None) if label is None else self.labels == label
        baseline_is_correct = None if baseline is None else self.is_correct[baseline][:, selection]
        weights = self._get_weights()[selection]
        value, low, high = estimate_mean(self.is_correct[name][:, selection], weights, self.seed, baseline_is_correct)
        return Estimate(value=value, low=low, high=high)

    def decide_verdict(self) -> tuple[str, Estimate]:
        """Return the verdict, and the change in balanced accuracy that it is based on."""
        baseline = self.get_baseline()
        change = self.estimate_recall(REAL_AND_SYNTHETIC, baseline)
        min_change = min(_MIN_CHANGE, _MIN_CHANGE_OF_ERROR_RATE * (1 - self._get_mean_recall(baseline)))
        return _classify_change(change, len(self.labels)) if abs(change.value) >= min_change else NO_DIFFERENCE, change

    def _get_weights(self) -> np.ndarray:
        return 1 / np.bincount(self.labels)[self.labels]

    def _get_mean_recall(self, name: str) -> float:
        return float(np.average(self.is_correct[name].mean(axis=0), weights=self._get_weights()))


def _classify_change(change: Estimate, image_count: int) -> str:
    """The bootstrap underestimates the variance of a few images, which may all have the same outcome."""
    if image_count < MIN_HELD_OUT_COUNT:
        return NO_DIFFERENCE
    return HELPS if change.low > 0 else HURTS if change.high < 0 else NO_DIFFERENCE


def compare_training_sets(
    outcomes: Outcomes, sets: TrainingSets, class_names: Sequence[str], network: str
) -> ClassifierUtility:
    test_counts = np.bincount(outcomes.labels, minlength=len(class_names))

    def estimate_class_recalls(name: str, baseline: str | None = None) -> list[Estimate | None]:
        return [outcomes.estimate_recall(name, baseline, label) if n else None for label, n in enumerate(test_counts)]

    baseline, (verdict, change) = outcomes.get_baseline(), outcomes.decide_verdict()
    recall_changes = estimate_class_recalls(REAL_AND_SYNTHETIC, baseline)
    changes = [(estimate, label) for label, estimate in enumerate(recall_changes) if estimate]
    classes_by_verdict: dict[str, list[str]] = {HELPS: [], HURTS: [], NO_DIFFERENCE: []}
    for estimate, label in sorted(changes, key=lambda pair: -abs(pair[0].value)):
        classes_by_verdict[_classify_change(estimate, test_counts[label])].append(class_names[label])
    accuracies = {name: float(is_correct.mean()) for name, is_correct in outcomes.is_correct.items()}
    return ClassifierUtility(
        ratio=accuracies[SYNTHETIC] / accuracies[REAL] if accuracies[REAL] else None,
        synthetic=accuracies[SYNTHETIC],
        real=accuracies[REAL],
        real_and_synthetic=accuracies[REAL_AND_SYNTHETIC],
        real_oversampled=accuracies.get(REAL_OVERSAMPLED),
        training_images=sets.real_count,
        test_images=len(outcomes.labels),
        network=network,
        runs=len(outcomes.is_correct[REAL]),
        verdict=verdict,
        baseline=baseline,
        change=change,
        recall_changes=recall_changes,
        improved_classes=classes_by_verdict[HELPS],
        worsened_classes=classes_by_verdict[HURTS],
        training_sets={
            name: TrainingSetScores(
                real_images=int((indices < sets.real_count).sum()),
                synthetic_images=int((indices >= sets.real_count).sum()),
                balanced_accuracy=outcomes.estimate_recall(name),
                recalls=estimate_class_recalls(name),
            )
            for name, indices in sets.indices.items()
        },
    )
