"""Accounts for the files and rows that are neither training images nor held-out images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cgan_base.errors import format_list

UNLABELLED, IGNORED, CONTAINER = "unlabelled", "ignored", "container"
"""The roles. A container is a file that was read for its rows, such as a label table or a Parquet shard."""
FILE, ROW = "file", "row"
EXAMPLE_COUNT = 3


class InventoryEntry(NamedTuple):
    role: str
    reason: str
    unit: str
    item_count: int
    examples: list[str]

    def __str__(self) -> str:
        names = format_list(name if name.isprintable() else ascii(name) for name in self.examples)
        suffix = ", ..." if self.item_count > len(self.examples) else ""
        unit = self.unit + "s" * (self.item_count != 1)
        return f"{self.item_count:,} {self.role} {unit} ({self.reason}): {names}{suffix}"


@dataclass
class Inventory:
    accounted_paths: set[str] = field(default_factory=set)
    """The files that a reader has read as records or added to the inventory."""
    _entries: dict[tuple[str, str, str], InventoryEntry] = field(default_factory=dict)

    @property
    def entries(self) -> tuple[InventoryEntry, ...]:
        return tuple(self._entries.values())

    def add(self, role: str, reason: str, unit: str, item_count: int, examples: Sequence[str]) -> None:
        if item_count:
            entry = self._entries.get((role, reason, unit), InventoryEntry(role, reason, unit, 0, []))
            self._entries[role, reason, unit] = entry._replace(
                item_count=entry.item_count + item_count,
                examples=[*entry.examples, *examples[:EXAMPLE_COUNT]][:EXAMPLE_COUNT],
            )

    def add_files(self, role: str, reason: str, paths: Iterable[str]) -> None:
        paths = list(paths)
        self.accounted_paths.update(paths)
        self.add(role, reason, FILE, len(paths), paths)
