"""The results of an evaluation. `cgan eval --json` prints these fields, and docs/evaluation.md explains them.

Pixel distances are root mean square (RMS) differences in grey levels from 0 to 255.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

WRONG_LABELS, NOISE, COLLAPSED, COPIED = "wrong labels", "noise", "collapsed", "copied"
IGNORES_CONDITION = "ignores its condition"
HELPS, NO_DIFFERENCE, HURTS = "helps", "no difference", "hurts"
REAL, REAL_OVERSAMPLED, REAL_AND_SYNTHETIC, SYNTHETIC = "real", "real_oversampled", "real_and_synthetic", "synthetic"
TRAINING_SET_NAMES = {
    REAL: "real",
    REAL_OVERSAMPLED: "real, oversampled",
    REAL_AND_SYNTHETIC: "real + synthetic",
    SYNTHETIC: "synthetic",
}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One metric for synthetic images and for real ones. A value is None if there are too few images."""

    synthetic: float | None = None
    real: float | None = None


@dataclass(frozen=True, kw_only=True)
class Utility:
    """The scores on held-out real images of networks that were trained on synthetic images, real images and both."""

    ratio: float | None
    """`synthetic / real`, or None if `real` is not positive."""
    synthetic: float
    real: float
    real_and_synthetic: float
    training_images: int
    test_images: int

    def get_min_ratio(self) -> float | None:
        """Return the lowest `ratio` of the networks, or None if one is undefined."""
        return self.ratio


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class TrainingSetScores:
    real_images: int
    """Includes the repetitions of oversampled images."""
    synthetic_images: int
    balanced_accuracy: Estimate
    """The mean of `recalls`."""
    recalls: list[Estimate | None]
    """One per label, or None for a class without test images."""


@dataclass(frozen=True, kw_only=True)
class ClassifierUtility(Utility):
    """The results of one type of classifier. The inherited scores are accuracies. All are means over `runs`."""

    real_oversampled: float | None
    """None if the classes are balanced."""
    network: str
    runs: int
    verdict: str
    """`HELPS`, `NO_DIFFERENCE` or `HURTS`."""
    baseline: str
    """`REAL` or `REAL_OVERSAMPLED`, whichever has the higher balanced accuracy."""
    change: Estimate
    """The balanced accuracy of `REAL_AND_SYNTHETIC` minus that of `baseline`."""
    recall_changes: list[Estimate | None]
    improved_classes: list[str]
    """The classes whose recall rises measurably, largest change first."""
    worsened_classes: list[str]
    training_sets: dict[str, TrainingSetScores]


@dataclass(frozen=True, kw_only=True)
class LabeledUtility(ClassifierUtility):
    """The results of the CNN that is trained from scratch, and under `pretrained` those of the linear probe."""

    steps: int
    flips: list[str]
    pretrained: ClassifierUtility | None

    def get_min_ratio(self) -> float | None:
        if self.pretrained is None or self.ratio is None:
            return self.ratio
        return None if self.pretrained.ratio is None else min(self.ratio, self.pretrained.ratio)


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    recommendation: str
    """Whether to train on the synthetic images, in a few sentences."""
    verdict: str
    """`HELPS`, `NO_DIFFERENCE` or `HURTS`."""


@dataclass(frozen=True, kw_only=True)
class DistributionScore:
    """A metric of all synthetic images together, such as FID."""

    value: float | None
    real: float | None
    """The same metric with real images instead of the synthetic ones."""
    network: str
    synthetic_images: int
    real_images: int
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    name: str
    synthetic_images: int
    training_images: int
    held_out_images: int
    label_accuracy: Comparison
    mistaken_for: str | None
    """The other class that the classifier predicts most often for the synthetic images."""
    ms_ssim: Comparison
    explained_variance: Comparison
    """The fraction of the images' variance along the leading principal components of the class's training images."""
    spacing: Comparison
    """The median distance to the nearest other image, within sets of equal size."""
    distance_to_training: Comparison
    """The median distance to the nearest training image."""
    near_copies: Comparison
    """The fraction of images that are much closer to a training image than held-out images are."""
    precision: float | None
    recall: float | None
    fid: float | None
    problems: list[str]
    """Any of `WRONG_LABELS`, `NOISE`, `COLLAPSED` and `COPIED`."""
    unjudged: dict[str, str]
    """The reason for each problem that could not be tested for."""


@dataclass(frozen=True, kw_only=True)
class Similarity:
    """How similar synthetic images are to held-out target images."""

    l1: float
    """The mean absolute difference in grey levels."""
    psnr: float
    ms_ssim: float


@dataclass(frozen=True, kw_only=True)
class BaseScores(ABC):
    """What identifies an evaluation and its test set. Every subclass also has `judge`, `utility` and `passed`."""

    model_sha256: str
    seed: int
    split_verified: bool
    unverified_reason: str | None
    held_out_duplicates: int
    """Held-out images that are excluded as duplicates or near-duplicates of training images."""
    held_out_seen_by_ancestors: int
    """Held-out images that are excluded because a run that the model was fine-tuned from trained on them."""

    @abstractmethod
    def get_check_results(self) -> "Sequence[CheckResult]":
        """Return the results that have `problems` and `unjudged`: one per class, or one for a paired model."""


@dataclass(frozen=True, kw_only=True)
class Scores(BaseScores, Recommendation):
    """The result for a class-conditional model."""

    judge: str
    """The classifier that `label_accuracy` and `confusion` use."""
    features: str
    """The feature network that each class's precision, recall and FID use."""
    utility: LabeledUtility
    label_accuracy: Comparison
    """The mean over the classes."""
    classes: list[ClassScores]
    confusion: list[list[int]]
    """The number of synthetic images for each [label, predicted label]."""
    real_confusion: list[list[int]]
    scores: dict[str, DistributionScore]
    passed: bool
    """Whether every class was judged and none has a problem."""

    def get_check_results(self) -> list[ClassScores]:
        return self.classes


@dataclass(frozen=True, kw_only=True)
class ConditionedScores(BaseScores):
    """The result for a paired model, which takes an input image, a mask or a vector."""

    condition: str
    judge: str
    """The condition predictor that `agreement` uses."""
    measure: str
    """The metric of `utility` and `agreement`."""
    utility: Utility
    agreement: Comparison
    """How well `judge` predicts held-out conditions from synthetic images and from real ones."""
    to_target: Similarity
    to_other_targets: Similarity
    """The baseline for `to_target`: each image is compared with the target of another pair."""
    detail: Comparison
    """The mean absolute difference between adjacent pixels, in grey levels. Blur lowers it."""
    variety: Comparison
    """The distance between two synthetic images for one condition, and between any two real images."""
    distance_to_training: Comparison
    fid: DistributionScore
    problems: list[str]
    """Any of `IGNORES_CONDITION`, `COLLAPSED` and `COPIED`."""
    unjudged: dict[str, str]
    """The reason for each problem that could not be tested for."""
    passed: bool

    def get_check_results(self) -> "list[ConditionedScores]":
        return [self]


AnyScores = Scores | ConditionedScores
CheckResult = ClassScores | ConditionedScores
