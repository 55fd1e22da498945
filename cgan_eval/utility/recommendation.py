"""Combines the verdicts of the two classifiers into one recommendation."""

from collections.abc import Sequence

from cgan_base.errors import format_list
from cgan_eval.scores import (
    HELPS,
    HURTS,
    NO_DIFFERENCE,
    REAL_AND_SYNTHETIC,
    REAL_OVERSAMPLED,
    ClassifierUtility,
    LabeledUtility,
    Recommendation,
)

_HEADLINES = {
    HELPS: "The synthetic data helps.",
    NO_DIFFERENCE: "The synthetic data makes no measurable difference.",
    HURTS: "The synthetic data hurts.",
}
_MAX_NAMED_CLASSES = 5
_MAX_CONCLUSIVE_INTERVAL_WIDTH = 0.1


def make_recommendation(utility: LabeledUtility, class_names: Sequence[str]) -> Recommendation:
    """A measurable change outweighs none. Between two, the classifier that reaches the higher accuracy decides."""
    classifiers: list[tuple[str, ClassifierUtility]] = [("a CNN trained from scratch", utility)]
    if utility.pretrained:
        classifiers.append(("a linear probe on a pretrained network", utility.pretrained))
    classifiers.sort(key=lambda pair: (pair[1].verdict != NO_DIFFERENCE, _get_best_accuracy(pair[1])), reverse=True)
    (subject, decisive), *others = classifiers
    sentences = [
        _HEADLINES[decisive.verdict],
        _get_advice(decisive),
        f"For {subject}, {_describe_mixture(decisive)} {_describe_change(decisive)}.",
        *_describe_classes(decisive, class_names),
    ]
    for other_subject, other in others:
        sentences.append(f"For {other_subject}, it {_describe_change(other)}.")
        if {decisive.verdict, other.verdict} == {HELPS, HURTS}:
            sentences.append("The classifiers disagree, so this recommendation follows the more accurate one.")
    return Recommendation(recommendation=" ".join(sentences), verdict=decisive.verdict)


def _get_best_accuracy(utility: ClassifierUtility) -> float:
    return max(utility.training_sets[name].balanced_accuracy.value for name in (utility.baseline, REAL_AND_SYNTHETIC))


def _describe_mixture(utility: ClassifierUtility) -> str:
    mixture = utility.training_sets[REAL_AND_SYNTHETIC]
    destination = "" if utility.real_oversampled is None else "the smaller classes of "
    return f"adding {mixture.synthetic_images:,} synthetic images to {destination}{mixture.real_images:,} real ones"


def _describe_change(utility: ClassifierUtility) -> str:
    before, after = (
        utility.training_sets[name].balanced_accuracy.value for name in (utility.baseline, REAL_AND_SYNTHETIC)
    )
    change, suffix = utility.change, " with oversampling" if utility.baseline == REAL_OVERSAMPLED else ""
    details = f"{100 * change.value:+.1f} points, 95% interval {100 * change.low:+.1f} to {100 * change.high:+.1f}"
    if utility.verdict == NO_DIFFERENCE:
        return f"leaves balanced accuracy about the same: {after:.1%} against {before:.1%}{suffix} ({details})"
    verb = "raises" if utility.verdict == HELPS else "lowers"
    return f"{verb} balanced accuracy from {before:.1%}{suffix} to {after:.1%} ({details})"


def _describe_classes(utility: ClassifierUtility, class_names: Sequence[str]) -> list[str]:
    """Without an overall change, a few of the classes' intervals exclude zero by chance, so no class is named."""
    if utility.verdict == NO_DIFFERENCE:
        return []
    descriptions = {
        name: f"{name!r} ({100 * change.value:+.0f} points)"
        for name, change in zip(class_names, utility.recall_changes, strict=True)
        if change
    }
    sentences = [
        f"Recall {verb} for {format_list(map(descriptions.get, names), _MAX_NAMED_CLASSES)}."
        for verb, names in (("rises", utility.improved_classes), ("falls", utility.worsened_classes))
        if names
    ]
    return sentences or ["No single class changes measurably."]


def _get_advice(utility: ClassifierUtility) -> str:
    if utility.verdict == HELPS:
        command = "" if utility.real_oversampled is None else " with cgan generate --balance"
        return f"Add the synthetic images to the real ones{command}."
    advice = "Train on the real images alone"
    advice += ", and oversample the smaller classes." if utility.baseline == REAL_OVERSAMPLED else "."
    if utility.verdict == NO_DIFFERENCE and utility.change.high - utility.change.low > _MAX_CONCLUSIVE_INTERVAL_WIDTH:
        advice += f" With only {utility.test_images:,} test images, even a large change could go undetected."
    return advice
