"""A segmentation mask, uint8 [H, W]. Its values are class indices, so they are never interpolated or rescaled."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageColor, ImageOps

from cgan_base.errors import InputError, format_list
from cgan_data.conditions.spatial import SpatialCondition
from cgan_data.images import decoding
from cgan_data.images.image_file import ImageFile

MASK = "mask"

_GOLDEN_ANGLE = 137.5


@dataclass(frozen=True, kw_only=True)
class MaskCondition(SpatialCondition):
    name: str = MASK

    noun, preset, accepted_dtype_kinds, rank = "masks", "spade", "biu", 2

    def find_invalid_values(self, array: np.ndarray) -> np.ndarray:
        return np.isin(array, self.values, invert=True)

    def _describe_range(self, column: int) -> str:
        return f", but this model's values are {format_list(self.values, 40)}"

    def _convert_array(self, array: np.ndarray) -> np.ndarray:
        masks = array[..., 0] if array.ndim == 4 and array.shape[3] == 1 else array
        if masks.ndim != 3 or masks.dtype.kind not in "biu" or masks.min(initial=0) < 0 or masks.max(initial=0) > 255:
            raise InputError(f"Masks must be [N, H, W] with integers from 0 to 255, not {masks.dtype} {masks.shape}.")
        return masks.astype(np.uint8, copy=False)

    def fit(self, conditions: np.ndarray, columns: tuple[str, ...]) -> "MaskCondition":
        if self.values:
            return self
        counts = sum(np.bincount(mask.ravel(), minlength=256) for mask in conditions)
        return replace(self, values=tuple(np.flatnonzero(counts).tolist()))

    def decode(self, image_file: ImageFile, manage_color: bool) -> tuple[np.ndarray, decoding.Palette]:
        return decoding.decode_mask(image_file)

    def resize(self, array: np.ndarray) -> np.ndarray:
        height, width = self.shape
        if array.shape == self.shape:
            return array
        return np.asarray(ImageOps.fit(Image.fromarray(array), (width, height), Image.Resampling.NEAREST))

    def render(self, conditions: np.ndarray) -> np.ndarray:
        """Each value gets a distinct hue. The lowest value, which is usually the background, is black."""
        hues = (np.arange(256) * _GOLDEN_ANGLE % 360).round()
        colors = np.array([ImageColor.getrgb(f"hsv({hue}, 75%, 95%)") for hue in hues], np.uint8)
        colors[self.values[0]] = 0
        return colors[conditions]
