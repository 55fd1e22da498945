"""The tables behind the recommendation: each training set's accuracy, and each class's recall."""

from cgan_eval.report.findings import list_test_set_notes
from cgan_eval.report.table import MAX_LISTED_CLASSES, Table, format_class_name, format_number
from cgan_eval.scores import TRAINING_SET_NAMES, ClassifierUtility, Estimate, Scores


def get_classifiers(scores: Scores) -> dict[str, ClassifierUtility]:
    """Return each classifier's results under its short name."""
    classifiers: dict[str, ClassifierUtility] = {"CNN": scores.utility}
    return classifiers | ({"Linear probe": scores.utility.pretrained} if scores.utility.pretrained else {})


def build_utility_tables(scores: Scores) -> list[Table]:
    recall_tables = [_build_recall_table(scores, name, utility) for name, utility in get_classifiers(scores).items()]
    return [_build_accuracy_table(scores), *recall_tables]


def _build_accuracy_table(scores: Scores) -> Table:
    classifiers = get_classifiers(scores)
    utilities = classifiers.values()
    rows = [
        [
            TRAINING_SET_NAMES[name].capitalize(),
            f"{result.real_images:,}",
            f"{result.synthetic_images:,}",
            *(_format_accuracy(utility, name) for utility in utilities),
        ]
        for name, result in scores.utility.training_sets.items()
    ]
    rows += [
        ["Change from adding synthetic", "", "", *(_format_estimate(utility.change, "+z.1f") for utility in utilities)],
        ["Utility", "", "", *(format_number(utility.ratio, ".3f") for utility in utilities)],
    ]
    return Table(
        title=f"Balanced accuracy on {scores.utility.test_images:,} held-out real images, in percent",
        header=["Training set", "Real images", "Synthetic images", *classifiers],
        rows=rows,
        notes=[*_list_accuracy_notes(scores), *list_test_set_notes(scores)],
    )


def _list_accuracy_notes(scores: Scores) -> list[str]:
    cnn, probe = scores.utility, scores.utility.pretrained
    baseline = (
        "real. The classes are balanced, so oversampling is not tested"
        if cnn.real_oversampled is None
        else "the better of real and oversampled. Oversampling repeats the images of the smaller classes"
    )
    flips = f"and {' and '.join(cnn.flips)} flips" if cnn.flips else "but no flips"
    runs = f"Scores are the mean of {cnn.runs} runs, and the intervals include the variation between them."
    if cnn.runs == 1:
        runs = "It was trained once per training set, so the intervals omit the variation between runs."
    notes = [
        "Balanced accuracy is the mean of the classes' recalls. The brackets are 95% confidence intervals.",
        f"Change: real + synthetic, minus {baseline}.",
        "Utility: the accuracy with synthetic images alone, divided by the accuracy with real images alone.",
        f"CNN: a {cnn.network}, for {cnn.steps:,} steps, with shifts {flips}. {runs}",
    ]
    if probe:
        notes.append(f"Linear probe: logistic regression on the features of the pretrained network {probe.network}.")
        if (probe.training_images, probe.test_images) != (cnn.training_images, cnn.test_images):
            notes[-1] += f" It uses {probe.training_images:,} real training and {probe.test_images:,} test images."
    return notes


def _build_recall_table(scores: Scores, classifier_name: str, utility: ClassifierUtility) -> Table:
    changes = {label: abs(change.value) if change else -1 for label, change in enumerate(utility.recall_changes)}
    labels = sorted(sorted(changes, key=lambda label: -changes[label])[:MAX_LISTED_CLASSES])
    rows = []
    for label in labels:
        class_scores = scores.classes[label]
        recalls = [result.recalls[label] for result in utility.training_sets.values()]
        rows.append(
            [
                format_class_name(class_scores.name),
                f"{class_scores.training_images:,}",
                *(format_number(100 * recall.value if recall else None, ".0f") for recall in recalls),
                _format_estimate(utility.recall_changes[label], "+z.0f"),
            ]
        )
    notes = [
        "Recall is the fraction of a class's test images that are classified correctly. "
        f"Change: real + synthetic, minus {TRAINING_SET_NAMES[utility.baseline]}."
    ]
    if len(labels) < len(changes):
        notes.append(f"These are the {len(labels)} of {len(changes):,} classes that change most.")
    return Table(
        title=f"{classifier_name}: recall of each class by training set, in percent",
        header=[
            "Class",
            "Class size",
            *(TRAINING_SET_NAMES[name].capitalize() for name in utility.training_sets),
            "Change",
        ],
        rows=rows,
        notes=notes,
        failed_row_indices=[
            index for index, label in enumerate(labels) if scores.classes[label].name in utility.worsened_classes
        ],
    )


def _format_accuracy(utility: ClassifierUtility, name: str) -> str:
    result = utility.training_sets.get(name)
    return _format_estimate(result.balanced_accuracy if result else None, ".1f")


def _format_estimate(estimate: Estimate | None, format_spec: str) -> str:
    if estimate is None:
        return "-"
    value, low, high = (format(100 * number, format_spec) for number in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"
