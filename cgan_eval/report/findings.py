"""Describes the outcome of the check in sentences."""

from cgan_base.errors import format_list
from cgan_eval.scores import (
    COLLAPSED,
    COPIED,
    IGNORES_CONDITION,
    NOISE,
    WRONG_LABELS,
    AnyScores,
    CheckResult,
    ClassScores,
    Scores,
)
from cgan_eval.splits import describe_exclusions

_EXPLANATIONS = {
    WRONG_LABELS: "A classifier trained on real images often assigns them to other classes, mostly {other_class!r}.",
    NOISE: "They do not resemble the real images, so the generator is untrained or has diverged.",
    COLLAPSED: "They differ from each other much less than real images do.",
    COPIED: "They include near copies of training images.",
    IGNORES_CONDITION: "They match their conditions much less than real images do.",
}


def split_recommendation(scores: Scores) -> tuple[str, str]:
    """Return the first sentence of the recommendation, and the others."""
    headline, _, details = scores.recommendation.partition(". ")
    return f"{headline}.", details


def list_findings(scores: AnyScores) -> list[str]:
    """Return one line per problem, and one per reason for which a problem could not be tested for."""
    if scores.passed:
        if isinstance(scores, Scores):
            return ["The check passed: no class has wrong labels, noise, collapse or copies of training images."]
        return ["The check passed: it tested the model and found no problem."]
    lines = []
    unjudged_subjects: dict[tuple[str, str], list[str]] = {}
    for result in scores.get_check_results():
        subject, other_class = _get_subject(result), result.mistaken_for if isinstance(result, ClassScores) else None
        for problem in result.problems:
            explanation = _EXPLANATIONS[problem].format(other_class=other_class)
            lines.append(f"Synthetic images of {subject}: {problem}. {explanation}")
        for problem, reason in result.unjudged.items():
            unjudged_subjects.setdefault((problem, reason), []).append(subject)
    return lines + [
        f'Could not test {format_list(subjects)} for "{problem}": {reason}.'
        for (problem, reason), subjects in unjudged_subjects.items()
    ]


def describe_failure(scores: AnyScores) -> str:
    """Return the error message of a failed check, with a remedy for each kind of failure."""
    results = scores.get_check_results()
    problems = dict.fromkeys(problem for result in results for problem in result.problems)
    sentences = []
    if problems:
        subjects = format_list(_get_subject(result) for result in results if result.problems)
        sentences.append(f"The check failed for {subjects}: {', '.join(problems)}.")
    if isinstance(scores, Scores) and problems.keys() - {COPIED}:
        sentences.append("Longer training (--minutes) may fix wrong labels, noise and collapse.")
    if unjudged_subjects := [_get_subject(result) for result in results if result.unjudged]:
        missing_data = "images of each class named" if isinstance(scores, Scores) else "pairs"
        sentences.append(
            f"The check could not judge {format_list(unjudged_subjects)}: add real {missing_data}, to the test split "
            "if the data has one, or train with a larger --holdout."
        )
    return " ".join(sentences)


def describe_low_utility(scores: AnyScores, min_utility: float) -> str | None:
    """Return the error message if a network's utility is below `min_utility` or undefined, and otherwise None."""
    ratio = scores.utility.get_min_ratio()
    if ratio is None:
        return "--min-utility cannot be met: utility is undefined, because the score with real images is not positive."
    network = "CNN" if ratio == scores.utility.ratio else "linear probe"
    return (
        f"Utility is {ratio:.3f} for the {network}, below --min-utility {min_utility:g}."
        if ratio < min_utility
        else None
    )


def list_test_set_notes(scores: AnyScores) -> list[str]:
    """Return sentences on the test set. A verified test set without exclusions has none."""
    notes = [f"The test set is not verified: {scores.unverified_reason}."] if scores.unverified_reason else []
    if exclusions := describe_exclusions(scores.held_out_duplicates, scores.held_out_seen_by_ancestors):
        notes.append(f"The test set excludes {exclusions}.")
    return notes


def _get_subject(result: CheckResult) -> str:
    return repr(result.name) if isinstance(result, ClassScores) else "the model"
