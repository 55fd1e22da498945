"""A table of the report, and the formats of its cells."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

MAX_LISTED_CLASSES = 40


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]
    failed_row_indices: Collection[int] = ()


def format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def format_class_name(name: str) -> str:
    return name if name.isprintable() else repr(name)
