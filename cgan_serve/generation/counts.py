"""Converts the count options of `generate` to the number of images per class."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cgan_base.errors import InputError
from cgan_base.validation import validate_int
from cgan_data.classes import ClassSpec
from cgan_data.loading import dataset
from cgan_serve.generation.sources.real_images import get_split_rule, require_same_classes
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.request import convert_to_labels

MAX_IMAGES = 10**9

# A class name may contain commas and equals signs, so an entry ends only at "=DIGITS" before a comma or the end.
_ENTRY_PATTERN = re.compile(r"(.+?)=\s*([0-9]{1,18})\s*(?:,|\Z)", re.DOTALL)


def resolve_counts(
    metadata: Metadata,
    *,
    n: int | None,
    per_class: int | None,
    counts: Mapping[Any, int] | str | None,
    balance: dataset.Data | None,
    data_classes: ClassSpec | None,
    skip_damaged: bool,
    input_count: int | None,
    per_input: int | None,
    real_counts: Mapping[str, int] | None,
) -> tuple[int, ...]:
    """Return the image count of each label. With `input_count`, there are no classes and the one entry is the total.

    `real_counts` are the training image counts of `balance`, if that is already loaded.
    """
    if input_count is not None:
        if any(option is not None for option in (n, per_class, counts, balance, data_classes)):
            raise InputError(
                "With inputs (--input), per_input (--per-input) sets the image count. "
                "Remove n, per_class, counts, balance and classes."
            )
        per_input = validate_int("per_input", 1 if per_input is None else per_input, 1, MAX_IMAGES // input_count)
        return (input_count * per_input,)
    if per_input is not None:
        raise InputError("per_input (--per-input) requires inputs (--input).")
    if sum(option is not None for option in (n, per_class, counts, balance)) != 1:
        raise InputError(
            "Set the image count with exactly one of n (-n), per_class (--per-class), counts (--counts) "
            "and balance (--balance)."
        )
    if data_classes is not None and balance is None:
        raise InputError("classes (--classes) names the classes of the dataset to balance, so it requires balance.")
    classes = metadata.classes
    if n is not None:
        quotient, remainder = divmod(validate_int("n", n, 1, MAX_IMAGES), len(classes))
        return tuple(quotient + (label < remainder) for label in range(len(classes)))
    if per_class is not None:
        return (validate_int("per_class", per_class, 1, MAX_IMAGES // len(classes)),) * len(classes)
    if balance is None:
        class_counts = _resolve_explicit_counts(classes, counts)
    else:
        real_counts = real_counts or dataset.count_training_images(
            balance, classes=data_classes, split_rule=get_split_rule(metadata), skip_damaged=skip_damaged
        )
        class_counts = _compute_balancing_counts(classes, real_counts)
    validate_int("The sum of the counts", sum(class_counts), 1, MAX_IMAGES)
    return class_counts


def _resolve_explicit_counts(classes: Sequence[str], counts: Mapping[Any, int] | str | None) -> tuple[int, ...]:
    """Return the count of each of `classes`, which is 0 for a class that `counts` omits."""
    if not isinstance(counts, Mapping | str):
        raise InputError(f"counts must map class names or labels to integers, not {counts!r:.60}.")
    label_by_class = {name: label for label, name in enumerate(classes)}
    entries = _parse_counts(counts, label_by_class) if isinstance(counts, str) else list(counts.items())
    labels = convert_to_labels([name for name, _ in entries], label_by_class).tolist()
    count_by_label: dict[int, int] = {}
    for label, (_, count) in zip(labels, entries, strict=True):
        if label in count_by_label:
            raise InputError(f"counts (--counts) has two entries for the class {classes[label]!r}.")
        count_by_label[label] = validate_int(f"The count of {classes[label]!r}", count, 0)
    return tuple(count_by_label.get(label, 0) for label in range(len(classes)))


def _parse_counts(text: str, label_by_class: Mapping[str, int]) -> list[tuple[str, int]]:
    """Parse "cat=100,dog=20". Whitespace around a name is removed unless a class has that exact name."""
    entries, position = [], 0
    while position < len(text):
        if not (match := _ENTRY_PATTERN.match(text, position)):
            raise InputError(f"counts (--counts) must have the form cat=100,dog=20, not {text[position:]!r:.60}.")
        entries.append((match[1] if match[1] in label_by_class else match[1].strip(), int(match[2])))
        position = match.end()
    return entries


def _compute_balancing_counts(classes: Sequence[str], real_counts: Mapping[str, int]) -> tuple[int, ...]:
    """Return, for each of the model's `classes`, the largest of `real_counts` minus the count of that class."""
    require_same_classes(list(real_counts), classes)
    if min(real_counts.values()) == (maximum := max(real_counts.values())):
        raise InputError(f"The dataset is already balanced: every class has {maximum:,} training images.")
    return tuple(maximum - real_counts[name] for name in classes)
