"""The interface of the archive formats, which write many images to one file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from io import RawIOBase
from typing import Protocol

import numpy as np

from cgan_data.conditions import Condition
from cgan_data.images.transforms import Shape

SYNTHETIC, PROBABILITIES = "synthetic", "probabilities"
"""The names of the optional fields of an image."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Consecutive rows of a dataset."""

    start: int
    """The first row."""
    indices: np.ndarray
    """int64 [N], the index of each image, which its file name contains."""
    conditions: np.ndarray
    """The labels, input images, masks or vectors."""
    pixels: np.ndarray
    """uint8 [N, H, W, C]."""
    files: list[bytes]
    """The encoded images. Empty if the format stores raw pixels."""
    condition_files: list[bytes]
    """The encoded conditions. Empty if the format stores raw pixels or the conditions are labels."""
    extra_fields: dict[str, np.ndarray] = field(default_factory=dict)
    """`SYNTHETIC` is bool [N], and `PROBABILITIES` is float32 [N, classes]. All chunks of a file have the same keys."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The properties of an archive that are known before its first chunk."""

    count: int
    shape: Shape
    classes: Sequence[str]
    condition: Condition | None
    suffix: str
    """The suffix of the image files."""
    extra_fields: Sequence[str]
    """The keys of each chunk's `extra_fields`."""


class Archive(Protocol):
    NAME: str
    """The format string of the file name, with the fields `split`, `part` and `parts`."""
    ENCODED: bool
    """Whether the archive stores encoded image files, as opposed to raw pixels."""

    def write(self, file: RawIOBase, chunks: Iterable[Chunk], layout: Layout) -> None:
        """Write `chunks` in one pass and in bounded memory. Equal arguments must give equal bytes."""
