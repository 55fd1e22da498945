"""The errors that cgan raises deliberately. Their messages are written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class CganError(Exception):
    """An operation failed for a reason that the message names. The CLI exits with status 1."""


class InputError(CganError, ValueError):
    """An argument or a file cannot be used. The CLI exits with status 2."""


class InstallError(CganError, ImportError):
    """A package is missing or conflicts with another. The CLI exits with status 1."""


def format_list(items: Iterable[object], max_count: int = 12) -> str:
    """Join the first `max_count` items for a message, and count the rest."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def make_printable(text: str) -> str:
    """Return `text`, or its `repr` if it has line breaks or other control characters."""
    return text if text.isprintable() else repr(text)


def make_unknown_choice_error(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `choices`, suggesting the nearest one."""
    choices = list(choices)
    by_casefold = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(str(name)[:200].casefold(), by_casefold, n=1)
    hint = f" Did you mean {by_casefold[nearest[0]]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r:.200}.{hint} Choose from {format_list(map(repr, choices))}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's error message, to quote in a `CganError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
