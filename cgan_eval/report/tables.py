"""Converts either kind of result to the tables that the text and the HTML report show."""

from collections.abc import Sequence

from cgan_eval.report.findings import list_test_set_notes
from cgan_eval.report.table import MAX_LISTED_CLASSES, Table, format_class_name, format_number
from cgan_eval.report.utility_tables import build_utility_tables
from cgan_eval.scores import AnyScores, ClassScores, Comparison, ConditionedScores, DistributionScore, Scores

_DISTANCE_NOTE = "Distances are root mean square pixel differences, in grey levels from 0 to 255."
_CLASS_COLUMNS = {
    "Label accuracy": "how often the CNN trained on real images predicts the intended class.",
    "MS-SSIM": "the similarity of two images of the class. Lower means more varied.",
    "Spacing": "the distance to the nearest other image. Far below the real value means collapse.",
    "To training": "the distance to the nearest training image. Far below the real value suggests copying.",
    "Near copies": "the fraction of images that are almost identical to a training image.",
    "k-NN precision": "the fraction of synthetic images that resemble real ones.",
    "k-NN recall": "the fraction of real images that resemble synthetic ones.",
    "FID": "the distance between the synthetic and the real feature distribution. Lower is better.",
}
_DISTRIBUTION_METRICS = {  # The title, the direction that is better, and the format.
    "fid": ("FID", "lower", ",.2f"),
    "intra_class_fid": ("Intra-class FID", "lower", ",.2f"),
    "kid": ("KID", "lower", ".4g"),
    "inception_score": ("Inception Score", "higher", ",.2f"),
    "parzen": ("Parzen log-likelihood", "higher", ",.2f"),
}


def build_tables(scores: AnyScores) -> list[Table]:
    if isinstance(scores, Scores):
        return [
            *build_utility_tables(scores),
            _build_class_table(scores),
            _build_distribution_table(scores.scores, _describe_features(scores)),
        ]
    return [
        _build_paired_utility_table(scores),
        _build_paired_table(scores),
        _build_target_table(scores),
        _build_distribution_table({"fid": scores.fid}, _describe_features(scores)),
    ]


def select_listed_labels(classes: Sequence[ClassScores]) -> list[int]:
    """Return the labels to list, ascending. Failed, unjudged and inaccurate classes take priority, in that order."""

    def get_sort_key(label: int) -> tuple[bool, bool, float | None]:
        return not classes[label].problems, not classes[label].unjudged, classes[label].label_accuracy.synthetic

    return sorted(sorted(range(len(classes)), key=get_sort_key)[:MAX_LISTED_CLASSES])


def _describe_features(scores: AnyScores) -> str:
    if isinstance(scores, Scores):
        return f"the features of the {'pretrained network' if scores.utility.pretrained else 'CNN'}"
    return f"the features of {'that CNN' if scores.fid.network.endswith(scores.judge) else scores.fid.network}"


def _build_paired_utility_table(scores: ConditionedScores) -> Table:
    utility = scores.utility
    return Table(
        title=f"Utility: {format_number(utility.ratio, '.3f')}",
        header=["CNN trained on", f"Test {scores.measure}"],
        rows=[
            [f"{utility.training_images:,} synthetic pairs", f"{utility.synthetic:.3f}"],
            [f"{utility.training_images:,} real pairs", f"{utility.real:.3f}"],
            ["Both", f"{utility.real_and_synthetic:.3f}"],
        ],
        notes=[
            f"Each CNN is tested on {utility.test_images:,} held-out real pairs. Utility is the first row "
            "divided by the second.",
            *list_test_set_notes(scores),
        ],
    )


def _build_class_table(scores: Scores) -> Table:
    classes = [scores.classes[label] for label in select_listed_labels(scores.classes)]
    notes = [
        f"Each class has {classes[0].synthetic_images:,} synthetic images. The value for real images is in brackets.",
        *(f"{column}: {definition}" for column, definition in _CLASS_COLUMNS.items()),
        _DISTANCE_NOTE,
        f"The last three columns use {_describe_features(scores)}.",
    ]
    if len(classes) < len(scores.classes):
        notes.insert(0, f"These are the worst {len(classes)} of {len(scores.classes):,} classes.")
    return Table(
        title=f"Label accuracy: {format_number(scores.label_accuracy.synthetic, '.1%')} for synthetic images, "
        f"{format_number(scores.label_accuracy.real, '.1%')} for held-out real images",
        header=["Class", *_CLASS_COLUMNS],
        rows=[_format_class_row(class_scores) for class_scores in classes],
        notes=notes,
        failed_row_indices=[index for index, class_scores in enumerate(classes) if class_scores.problems],
    )


def _format_class_row(scores: ClassScores) -> list[str]:
    return [
        format_class_name(scores.name),
        _format_comparison(scores.label_accuracy, ".0%"),
        _format_comparison(scores.ms_ssim, ".2f"),
        _format_comparison(scores.spacing, ".1f"),
        _format_comparison(scores.distance_to_training, ".1f"),
        _format_comparison(scores.near_copies, ".0%"),
        format_number(scores.precision, ".2f"),
        format_number(scores.recall, ".2f"),
        format_number(scores.fid, ".1f"),
    ]


def _build_paired_table(scores: ConditionedScores) -> Table:
    return Table(
        title="Synthetic and real images compared",
        header=["Metric", "Synthetic (real)"],
        rows=[
            ["Agreement", _format_comparison(scores.agreement, ".3f")],
            ["Detail", _format_comparison(scores.detail, ".1f")],
            ["Variety", _format_comparison(scores.variety, ".1f")],
            ["To training", _format_comparison(scores.distance_to_training, ".1f")],
        ],
        notes=[
            f"Agreement: the {scores.measure} of a {scores.judge}. Higher is better.",
            "Detail: the mean difference between adjacent pixels, in grey levels. Blur lowers it.",
            "Variety: the distance between two synthetic images for one condition, and between any two real images.",
            f"To training: {_CLASS_COLUMNS['To training']}",
            _DISTANCE_NOTE,
        ],
    )


def _build_target_table(scores: ConditionedScores) -> Table:
    similarities = {"The same condition": scores.to_target, "Another condition": scores.to_other_targets}
    return Table(
        title="Similarity to the held-out target images",
        header=["Target of", "L1 (grey levels)", "PSNR (dB)", "MS-SSIM"],
        rows=[[name, f"{s.l1:.1f}", f"{s.psnr:.1f}", f"{s.ms_ssim:.3f}"] for name, s in similarities.items()],
        notes=["A model that follows its condition has a lower L1, and a higher PSNR and MS-SSIM, in the first row."],
    )


def _build_distribution_table(scores: dict[str, DistributionScore], features: str) -> Table:
    rows, notes = [], [f"{'FID and KID use' if 'kid' in scores else 'FID uses'} {features}."]
    for key, score in scores.items():
        title, better_direction, format_spec = _DISTRIBUTION_METRICS[key]
        values = _format_comparison(Comparison(synthetic=score.value, real=score.real), format_spec)
        rows.append([title, values, better_direction, f"{score.synthetic_images:,}", f"{score.real_images:,}"])
        notes.append(f"{title}: {score.note}.")
    return Table(
        title="Distribution metrics",
        header=["Metric", "Synthetic (real)", "Better", "Synthetic images", "Real images"],
        rows=rows,
        notes=notes,
    )


def _format_comparison(comparison: Comparison, format_spec: str) -> str:
    return f"{format_number(comparison.synthetic, format_spec)} ({format_number(comparison.real, format_spec)})"
