"""The base class of input images and segmentation masks."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cgan_data.conditions.base import Condition
from cgan_data.images.decoding import Palette
from cgan_data.images.encoding import encode_png
from cgan_data.images.image_file import ImageFile

_BLOCKS_PER_SIDE = 5


@dataclass(frozen=True, kw_only=True)
class SpatialCondition(Condition):
    """A uint8 array whose first two axes are the height and the width."""

    dtype, suffix = "uint8", ".png"
    allows_side_by_side: ClassVar[bool] = False
    """Whether one file may contain the condition and the image side by side."""

    def _reshape(self, array: np.ndarray) -> np.ndarray:
        """With one channel, the channel axis is optional."""
        is_single_channel = array.shape[1:] in (self.shape[:2], (*self.shape[:2], 1))
        return array.reshape(len(array), *self.shape) if is_single_channel and math.prod(self.shape[2:]) == 1 else array

    def encode(self, condition: np.ndarray) -> bytes:
        return encode_png(np.atleast_3d(condition))

    def make_dummy_inputs(self, count: int) -> np.ndarray:
        """Each condition is a grid of blocks with random values."""
        block_shape = (count, _BLOCKS_PER_SIDE, _BLOCKS_PER_SIDE, *self.shape[2:])
        choices = np.array(self.values or range(256), np.uint8)
        blocks = np.random.default_rng(0).permuted(np.resize(choices, math.prod(block_shape))).reshape(block_shape)
        rows, columns = (np.arange(side) * _BLOCKS_PER_SIDE // side for side in self.shape[:2])
        return np.ascontiguousarray(blocks[:, rows][:, :, columns])

    @abstractmethod
    def decode(self, image_file: ImageFile, manage_color: bool) -> tuple[np.ndarray, Palette]:
        """Return one condition at the file's own size, and the palette colors that its values index, if any."""

    @abstractmethod
    def resize(self, array: np.ndarray) -> np.ndarray:
        """Resize and center-crop one condition to `shape`."""

    def loses_color(self, array: np.ndarray) -> bool:
        """Whether `resize` would convert a color image to grey."""
        return False
