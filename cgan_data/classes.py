"""Resolves and validates class names, and converts them to directory names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from cgan_base.errors import InputError, format_list
from cgan_base.validation import validate_int

MAX_CLASSES = 100_000

ClassSpec = int | Sequence[str] | str | PathLike[str]
"""A class count, a sequence of names, or the path of a UTF-8 text file with one name per line."""

_MAX_DIRECTORY_NAME_BYTES = 200
# Names that Windows forbids, or that readers of class directories skip as hidden or system files.
_UNSAFE_NAME = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f]|^[. ]|[. ]$|^__'
    r"|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)",
    re.IGNORECASE,
)
_RESERVED_NAMES = {"manifest.json", "thumbs.db", "desktop.ini", "lost+found"}
# Hugging Face's `imagefolder` takes a directory whose name has one of these words for a split, and omits the others.
_SPLIT_KEYWORD = re.compile(
    r"(?<![^-._ 0-9])(train|training|validation|valid|dev|val|test|testing|eval|evaluation)(?![^-._ 0-9])"
)


def resolve_class_names(spec: ClassSpec) -> tuple[str, ...]:
    """Return distinct, non-empty names in label order. A count N gives "0" to "N-1"."""
    if isinstance(spec, int | Integral):
        return tuple(map(str, range(validate_int("The number of classes", spec, 1, MAX_CLASSES))))
    names = _read_names(Path(spec)) if isinstance(spec, str | PathLike) else list(spec)
    validate_int("The number of classes", len(names), 1, MAX_CLASSES)
    if invalid_names := [name for name in names if not isinstance(name, str) or not name.strip()]:
        raise InputError(f"A class name must be a non-blank string, not {format_list(map(repr, invalid_names))}.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Class names must be distinct, but these repeat: {format_list(map(repr, duplicates))}.")
    return tuple(map(str, names))


def _read_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read the class names in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class name per line.") from None
    if names := [line.strip() for line in lines if line.strip()]:
        return names
    raise InputError(f"{path} is empty. It needs one class name per line.")


def rename_classes(classes: Sequence[str], spec: ClassSpec | None) -> tuple[str, ...]:
    """Return the names of `spec`, which replace `classes` by index, or `classes` if `spec` is None."""
    if spec is None:
        return tuple(classes)
    names = resolve_class_names(spec)
    if len(names) != len(classes):
        raise InputError(
            f"There are {len(classes):,} classes, but {len(names):,} names: {format_list(map(repr, names), 4)}. "
            "Give one name per line, in label order, without a header line."
        )
    if isinstance(spec, Integral) or names == tuple(classes):
        return tuple(classes)
    if all(name.isdecimal() for name in classes):
        is_misleading = list(classes) != sorted(classes, key=int)
    else:
        labels_by_name = {name.casefold(): label for label, name in enumerate(classes)}
        is_misleading = any(labels_by_name.get(name.casefold(), label) != label for label, name in enumerate(names))
    if is_misleading:
        raise InputError(
            f"These names may be assigned to the wrong classes, whose order is {format_list(map(repr, classes))}. "
            "List them in that order, or rename the class directories instead."
        )
    return names


def make_directory_names(classes: Sequence[str]) -> list[str]:
    """Return one directory name per class, such that sorting the names gives the label order.

    Readers of class directories assign labels by sorting. The class names are used unchanged if they are sorted, and
    valid and distinct on every common file system. Otherwise each gets a zero-padded label and is escaped.
    """
    are_distinct = len({unicodedata.normalize("NFC", name).casefold() for name in classes}) == len(classes)
    are_safe = all(
        name.isprintable() and not _UNSAFE_NAME.search(name) and len(name.encode()) <= _MAX_DIRECTORY_NAME_BYTES
        for name in classes
    )
    is_reserved = any(name.lower() in _RESERVED_NAMES or _SPLIT_KEYWORD.search(name) for name in classes)
    if are_distinct and are_safe and not is_reserved and list(classes) == sorted(classes):
        return list(classes)
    digit_count = len(str(len(classes) - 1))
    return [f"{label:0{digit_count}}_{_escape_name(name)}" for label, name in enumerate(classes)]


def _escape_name(name: str) -> str:
    characters = (
        char if char.isalnum() else quote(char, safe=" ", errors="replace").replace(".", "%2E") for char in name
    )
    truncated = _escape_split_keywords("".join(characters)).encode()[:_MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore")
    return _escape_split_keywords(truncated.rstrip())  # Truncation may create a keyword at the end.


def _escape_split_keywords(name: str) -> str:
    """Percent-encode each keyword's last letter: `train` becomes `trai%6E`."""
    return _SPLIT_KEYWORD.sub(lambda match: f"{match[0][:-1]}%{ord(match[0][-1]):02X}", name)
