"""Converts and resizes single images. Pixels are uint8 [H, W, C], C being 1 or 3."""

import numpy as np
from PIL import Image, ImageOps

Shape = tuple[int, int, int]
"""Height, width, channels."""

_GREY_TOLERANCE = 2


def to_pixels(images: np.ndarray) -> np.ndarray:
    """Convert a model's output, uint8 [N, H, W, C] or float [N, C, H, W] in [-1, 1], to uint8 [N, H, W, C]."""
    if images.dtype == np.uint8:
        return images
    return np.clip(images * 127.5 + 128, 0, 255).astype(np.uint8).transpose(0, 2, 3, 1)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def resize_and_center_crop(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize `pixels` to cover `shape`, keeping the aspect ratio, and crop the center."""
    if pixels.shape == shape:
        return pixels
    height, width, channels = shape
    image = ImageOps.fit(to_pillow(pixels), (width, height), Image.Resampling.LANCZOS)
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def is_grey(pixels: np.ndarray) -> bool:
    """Whether the channels are equal, apart from the rounding errors of lossy formats."""
    return int(np.abs(pixels[..., 1:].astype(np.int16) - pixels[..., :1]).max(initial=0)) <= _GREY_TOLERANCE


def describe_shape(shape: Shape) -> str:
    height, width, channels = shape
    return f"{width}x{height} {'grey' if channels == 1 else 'color'}"
