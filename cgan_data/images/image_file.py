"""References to image files that have not been decoded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class ImageFile(NamedTuple):
    name: str
    """The path of the file, or if `content` is given, its name in messages."""
    content: bytes | None = None
    half: int | None = None
    """For a side-by-side file: 0 selects the left half, and 1 the right half."""


@dataclass(frozen=True)
class ImageFiles(Iterable[ImageFile]):
    """Calls `list_files` on each iteration, so the contents of the files need not stay in memory."""

    list_files: Callable[[], Iterable[ImageFile]]

    def __iter__(self) -> Iterator[ImageFile]:
        return iter(self.list_files())
