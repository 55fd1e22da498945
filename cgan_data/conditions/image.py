"""An input image, uint8 [H, W, C]."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cgan_data.conditions.spatial import SpatialCondition
from cgan_data.images import decoding, transforms
from cgan_data.images.arrays import convert_image_arrays
from cgan_data.images.image_file import ImageFile

INPUT = "input"


@dataclass(frozen=True, kw_only=True)
class ImageCondition(SpatialCondition):
    name: str = INPUT

    noun, preset, accepted_dtype_kinds, rank = "input images", "pix2pix", "iu", 3
    image_directory_name, allows_side_by_side = "target", True

    def find_invalid_values(self, array: np.ndarray) -> np.ndarray:
        return np.zeros((), bool) if array.dtype == np.uint8 else (array < 0) | (array > 255)

    def _describe_range(self, column: int) -> str:
        return ", outside 0 to 255"

    def convert_arrays(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple[str, ...]]:
        images, notes = convert_image_arrays(arrays)
        return images, tuple(f"Inputs: {note}" for note in notes)

    def decode(self, image_file: ImageFile, manage_color: bool) -> tuple[np.ndarray, decoding.Palette]:
        return decoding.decode(image_file, self.depth, manage_color)[0], {}

    def resize(self, array: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        return transforms.resize_and_center_crop(array, (height, width, channels))

    def loses_color(self, array: np.ndarray) -> bool:
        return array.shape[2] > self.shape[2] and not transforms.is_grey(array)

    def render(self, conditions: np.ndarray) -> np.ndarray:
        return conditions
