"""Decodes input images and segmentation masks to the size of a model's condition."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import Condition, SpatialCondition
from cgan_data.images.decoding import Palette
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.images.parallel import map_image_files

_ASPECT_TOLERANCE = 1.0  # In pixels of the smaller of two images.


class ConditionImage(NamedTuple):
    name: str
    array: np.ndarray
    original_size: tuple[int, int]
    """(height, width) before resizing."""
    has_lost_color: bool
    palette: Palette

    def describe_size(self) -> str:
        return f"{self.name} is {self.original_size[1]}x{self.original_size[0]}"


def have_same_aspect_ratio(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes that start with (height, width) have the same aspect ratio, apart from rounding."""
    (height, width), (other_height, other_width) = sorted((first[:2], second[:2]))
    return abs(height * other_width - width * other_height) < _ASPECT_TOLERANCE * max(other_height, other_width)


def decode_condition_images(
    condition: SpatialCondition, images: ImageFiles | np.ndarray, count: int, threads: int, manage_color: bool = True
) -> Iterator[ConditionImage | str]:
    """Yield each of the `count` images, or the name and the error of a corrupt file."""
    if isinstance(images, np.ndarray):
        yield from (_resize_image(condition, f"{condition.name} {i}", array, {}) for i, array in enumerate(images))
        return
    first_uses: dict[int, tuple[tuple[int, ...], str]] = {}
    read_image = partial(read_condition_image, condition, manage_color=manage_color)
    for result in map_image_files(read_image, images, count, threads):
        if not isinstance(result, str):
            # An editor that optimizes a palette keeps the colors but changes the indices.
            for index, color in result.palette.items():
                first_color, first_name = first_uses.setdefault(index, (color, result.name))
                if first_color != color:
                    raise InputError(
                        f"{first_name} and {result.name} give the index {index} different colors, so it may mean two "
                        "classes. Save all masks with one palette."
                    )
        yield result


def read_condition_image(condition: Condition, image_file: ImageFile, manage_color: bool = True) -> ConditionImage:
    assert isinstance(condition, SpatialCondition)
    return _resize_image(condition, image_file.name, *condition.decode(image_file, manage_color))


def _resize_image(condition: SpatialCondition, name: str, array: np.ndarray, palette: Palette) -> ConditionImage:
    size = array.shape[0], array.shape[1]
    return ConditionImage(name, condition.resize(array), size, condition.loses_color(array), palette)


def validate_condition_image(image: ConditionImage | str, condition: Condition) -> np.ndarray:
    """Return `image` as a model's input. It may have been resized, but not cropped or converted to grey."""
    height, width = condition.shape[:2]
    if isinstance(image, str):
        raise InputError(f"Cannot read {image}.")
    if not have_same_aspect_ratio(image.original_size, condition.shape):
        raise InputError(f"{image.describe_size()}, which does not scale to {width}x{height}.")
    if image.has_lost_color:
        raise InputError(f"{image.name} is in color, but this model's inputs are grey.")
    if (is_invalid := condition.find_invalid_values(image.array)).any():
        value, valid_values = image.array[is_invalid][0], format_list(condition.values, 40)
        raise InputError(f"{image.name} contains {value}, but this model's masks have the values {valid_values}.")
    return image.array
