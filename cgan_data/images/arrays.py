"""Converts arrays of images, of any supported dtype and axis order, to uint8 [N, H, W, C]."""

from collections.abc import Callable, Sequence

import numpy as np

from cgan_base.errors import InputError
from cgan_data.images.decoding import convert_to_8_bits, infer_bit_depth

_RANGE_TOLERANCE = 1e-3
_MAX_STANDARDIZED_VALUE = 16


def convert_image_arrays(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Convert one array per split, using the value range of the first. Return them, and a note on that range."""
    convert, notes = _infer_conversion(arrays[0])
    return [_move_channels_last(convert(array)) for array in arrays], notes


def _infer_conversion(images: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[str, ...]]:
    if images.dtype == np.uint8 or not images.size:
        return lambda array: array.astype(np.uint8, copy=False), ()
    if images.dtype.kind not in "iufb":
        raise InputError(f"Images must be an array of numbers, not of {images.dtype}.")
    minimum, maximum = float(images.min()), float(images.max())
    if images.dtype.kind in "iu" and minimum >= 0 and 255 < maximum < 2**16:
        depth = infer_bit_depth(int(maximum))
        note = f"The maximum value is {maximum:g}, so the values are read as {depth}-bit"
        return lambda array: convert_to_8_bits(array, depth), (note,)
    # Floats with a maximum slightly above 1 are standardized values, not a dark image in [0, 255].
    ranges = [(0, 1), (-1, 1), *([(0, 255)] if maximum > _MAX_STANDARDIZED_VALUE or images.dtype.kind != "f" else [])]
    description = f"values range from {minimum:g} to {maximum:g}"
    for black, white in ranges:
        if black - _RANGE_TOLERANCE <= minimum <= maximum <= white + _RANGE_TOLERANCE:
            break
    else:
        raise InputError(
            f"The images' {description}, so the black and white levels are unknown. "
            "Undo any normalization, and pass the images in [0, 1], in [-1, 1] or as uint8."
        )
    scale = np.float32(255 / (white - black))
    note = f"The {description}, so {black} is read as black and {white} as white"
    return lambda array: np.rint((array - np.float32(black)) * scale).clip(0, 255).astype(np.uint8), (note,)


def _move_channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"Images must be [N, H, W], [N, H, W, C] or [N, C, H, W] with 1 or 3 channels, not {list(images.shape)}."
    )
