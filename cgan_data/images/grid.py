"""Image grids: one captioned row of images per class or condition."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Protocol

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from cgan_base.atomic import write_file_atomically
from cgan_base.errors import InputError
from cgan_data.images.transforms import Shape, to_pillow

MAX_PIXELS = 50_000_000
MAX_SIDE = 16_000
DEFAULT_ROWS = 40
"""The number of classes in a grid unless the user selects them."""

_GRID_MARKER = "cgan image grid"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_GAP, _MARGIN, _MIN_CELL_SIDE, _FONT_SIZE, _MAX_CAPTION_LENGTH = 2, 8, 56, 14, 40


class _Renderable(Protocol):
    def render(self, conditions: np.ndarray) -> np.ndarray | None: ...


def _compute_cell_size(shape: Shape) -> tuple[int, int]:
    """Return an image's (height, width) in the grid. Small images are enlarged by an integer factor to stay sharp."""
    scale = -(-_MIN_CELL_SIDE // max(shape[:2]))
    return shape[0] * scale, shape[1] * scale


def validate_grid(path: Path, row_count: int, column_count: int, shape: Shape) -> None:
    """Raise `InputError` if such a grid cannot be written to `path`. Call it before generating the images."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"An image grid's file name must end in {', '.join(_FORMATS)}, but it is {path}.")
    cell_height, cell_width = _compute_cell_size(shape)
    height, width = row_count * (cell_height + _GAP), column_count * (cell_width + _GAP)
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise InputError(
            f"A grid of {row_count:,} by {column_count:,} images is too large (the limits are {MAX_SIDE:,} px per side "
            f"and {MAX_PIXELS // 10**6} megapixels). Request fewer images, or use `cgan generate`."
        )


def prepend_condition_column(condition: _Renderable | None, conditions: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Prepend a column with each row's condition to `grid`, [rows, columns, H, W, C], if `condition` renders them."""
    if condition is None or (column := condition.render(conditions)) is None:
        return grid
    channels = max(grid.shape[4], column.shape[3])
    return np.hstack([np.broadcast_to(images, (*images.shape[:4], channels)) for images in (column[:, None], grid)])


def make_class_captions(labels: Iterable[int], classes: Sequence[str]) -> list[str]:
    return [f"{label}: {classes[label]}" for label in labels]


def is_image_grid(path: Path) -> bool:
    """Whether `write_grid` wrote this PNG or JPEG file."""
    with suppress(OSError):
        if path.suffix.lower() in _FORMATS and path.is_file():
            with path.open("rb") as file:
                return _GRID_MARKER.encode() in file.read(128)
    return False


def write_grid(path: Path, grid: np.ndarray, names: Sequence[str]) -> None:
    """Write `grid`, uint8 [rows, columns, H, W, C], with the caption `names[row]` to the left of each row."""
    row_count, column_count, image_height, image_width, channels = grid.shape
    height, width = _compute_cell_size((image_height, image_width, channels))
    font = ImageFont.load_default(_FONT_SIZE)
    # Pillow's default font has only ASCII glyphs, and draws any other character as a box.
    captions = [" ".join(anyascii(name).split())[:_MAX_CAPTION_LENGTH] for name in names]
    left = int(max(map(font.getlength, captions))) + 2 * _MARGIN
    size = left + column_count * (width + _GAP), row_count * (height + _GAP) + _GAP
    canvas = Image.new("L" if channels == 1 else "RGB", size, "white")
    draw = ImageDraw.Draw(canvas)
    for row, caption in enumerate(captions):
        top = _GAP + row * (height + _GAP)
        draw.text((_MARGIN, top + height // 2), caption, "black", font, anchor="lm")
        for column, pixels in enumerate(grid[row]):
            cell = to_pillow(pixels).resize((width, height), Image.Resampling.NEAREST)
            canvas.paste(cell, (left + column * (width + _GAP), top))
    buffer, png_info = BytesIO(), PngInfo()
    png_info.add_text("Comment", _GRID_MARKER)
    canvas.save(buffer, _FORMATS[path.suffix.lower()], quality=95, pnginfo=png_info, comment=_GRID_MARKER)
    write_file_atomically(path, buffer.getvalue())
