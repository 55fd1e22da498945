"""Recognizes split names in directory names, file names and table columns."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from cgan_base.errors import InputError, format_list


class Split(IntEnum):
    """Where two sources disagree, the larger value applies, so a held-out file never becomes a training file."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 3
    UNLABELED = 4
    OUTSIDE = 5
    """In data that has splits, but in none of them."""


class SplitName(NamedTuple):
    split: Split
    qualifier: tuple[str, ...]
    """The words that are not generic, such as `cars` in `cars_train_images`, or `tube` in `test tube`."""
    is_exact: bool
    """False if the name needs a counterpart to count as a split: it has a qualifier, or is as ambiguous as `dev`."""


LEGACY_NAMES = dict.fromkeys(("train", "training"), Split.TRAIN) | dict.fromkeys(("test", "testing"), Split.TEST)
LEGACY_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), Split.VALIDATION)

_EXACT_WORDS = {word: split for word, split in LEGACY_NAMES.items() if word != "dev"}
_EXACT_WORDS |= {"trainval": Split.TRAIN, "holdout": Split.TEST, "heldout": Split.TEST}
_EXACT_WORDS |= dict.fromkeys(("unlabeled", "unlabelled"), Split.UNLABELED)
_WORDS = _EXACT_WORDS | dict.fromkeys(("dev", "eval", "evaluation", "validate"), Split.VALIDATION)
_WORDS |= dict.fromkeys(("pred", "predict", "prediction", "predictions", "inference"), Split.UNLABELED)
_GENERIC = (
    "sets?|data|datasets?|splits?|images?|imgs?|pics?|pictures?|photos?|files?|jpe?g|png|raw|all|public|private|final"
    "|labels?|classes|annotations?|metadata|list|gt|of|v"
)
_GENERIC_WORD = re.compile(rf"{_GENERIC}|\d+")
_SPLIT_WORD = re.compile(rf"(?:{_GENERIC})?({'|'.join(_WORDS)})(?:{_GENERIC})?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_a-zA-Z]+")

_LEGACY_HEADERS = ("split", "subset")
_HEADERS = (*_LEGACY_HEADERS, "usage", "partition", "datasplit", "splitname", "traintest", "traintestsplit")
_OPTIONAL_HEADERS = ("set", "dataset", "phase", "stage", "mode", "fold", "group")
_BOOLEANS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False, "": False}


def split_words(name: str) -> list[str]:
    """Split at punctuation, digits and camel case, into lowercase words."""
    return [word.lower() for word in _WORD.findall(re.sub(r"(?i)(h[eo]ld)[ _-]out", r"\1out", name))]


def is_generic_name(name: str) -> bool:
    """Whether `name`, like `images` or `data_v2`, says nothing about the content. A number may be a class."""
    words = split_words(name)
    return not all(map(str.isdecimal, words)) and all(map(_GENERIC_WORD.fullmatch, words))


@lru_cache(4096)
def parse_split_name(name: str) -> SplitName | None:
    """Return None if `name` has no split word, or names both sides, like `train_test_split`."""
    matches = [(word, _SPLIT_WORD.fullmatch(word)) for word in split_words(name)]
    words = [match[1] for _, match in matches if match]
    splits = {_WORDS[word] for word in words}
    if not splits or splits >= {Split.TRAIN, Split.TEST}:
        return None
    qualifier = tuple(word for word, match in matches if not match and not _GENERIC_WORD.fullmatch(word))
    split = Split.TRAIN if splits == {Split.TRAIN, Split.VALIDATION} else max(splits)
    return SplitName(split, qualifier, not qualifier and any(word in _EXACT_WORDS for word in words))


@lru_cache(64)
def parse_boolean(text: str) -> bool | None:
    """Parse a word such as `yes`, or 0 or 1 in any notation. An empty cell is false."""
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return _BOOLEANS.get(text.lower())


def parse_split_column(
    table: object, header: str, cells: Sequence[Any], is_legacy: bool, allow_bare_flag: bool = False
) -> list[Split] | None:
    """Return each row's split, or None if this is not a split column.

    A split column has a usual header, or contains mostly split names, or is a boolean flag such as `is_valid`. With
    `allow_bare_flag`, the flag may lack the prefix `is`; in a one-hot table, a column `train` is a class.
    """
    words = split_words(header)
    if is_legacy and "".join(words) not in _LEGACY_HEADERS:
        return None
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    counts, name = Counter(texts), "".join(words)
    if not any(counts):
        return None
    flag = parse_split_name("_".join(words).removeprefix("is"))
    is_flag = name.startswith("is") or (allow_bare_flag and all(parse_boolean(text) is not None for text in counts))
    if flag and flag.is_exact and is_flag:
        flag_splits: dict[bool | None, Split] = {
            True: flag.split,
            False: Split.TEST if flag.split is Split.TRAIN else Split.TRAIN,
        }
        splits, expected = {text: flag_splits.get(parse_boolean(text), Split.NONE) for text in counts}, "true or false"
    else:
        splits, expected = {text: _parse_split_value(text) for text in counts}, "train, val or test"
        has_held_out = max(splits.values()) > Split.TRAIN
        is_mostly_splits = 2 * sum(counts[text] for text in counts if splits[text]) > len(texts)
        has_split_values = is_mostly_splits and has_held_out and Split.TRAIN in splits.values()
        if not (name in _HEADERS or has_split_values or (name in _OPTIONAL_HEADERS and any(splits.values()))):
            return None
    if invalid_values := [text for text, split in splits.items() if not split]:
        raise InputError(
            f"{table}: the split column {header!r} contains {format_list(map(repr, invalid_values))}, first in data "
            f"row {texts.index(invalid_values[0]) + 1}. Use {expected} in every row, or rename the column if it is not "
            "the split."
        )
    return [splits[text] for text in texts]


def _parse_split_value(text: str) -> Split:
    name = parse_split_name(text)
    return name.split if name and not name.qualifier else Split.NONE


def merge_splits(row_count: int, columns: Sequence[Sequence[Split] | None]) -> list[Split]:
    """Combine the results of `parse_split_column` for every column of a table."""
    return [max(splits) for splits in zip([Split.NONE] * row_count, *filter(None, columns), strict=True)]
