"""Encodes uint8 [H, W, C] pixels as image files."""

from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import imagecodecs
import numpy as np

from cgan_data.images.transforms import to_pillow

_BLOCK_PIXEL_BYTES = 3900  # With its headers, a PNG file with this many pixel bytes fits one 4 KiB disk block.


def encode_png(pixels: np.ndarray) -> bytes:
    """An image that fits one disk block uncompressed is not compressed, which is eight times as fast."""
    level = 0 if pixels.size <= _BLOCK_PIXEL_BYTES else 1
    png = imagecodecs.PNG
    return bytes(
        imagecodecs.png_encode(_to_contiguous(pixels), level=level, strategy=png.STRATEGY.RLE, filter=png.FILTER.UP)
    )


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Quality 95, without chroma subsampling."""
    return bytes(imagecodecs.jpeg8_encode(_to_contiguous(pixels), level=95, subsampling="444"))


def encode_webp(pixels: np.ndarray) -> bytes:
    """Lossless. WebP has no grey mode, so a grey image decodes to three equal channels."""
    buffer = BytesIO()
    to_pillow(pixels).save(buffer, "WEBP", lossless=True, quality=0, method=0)
    return buffer.getvalue()


class Encoding(NamedTuple):
    suffix: str
    encode: Callable[[np.ndarray], bytes]


ENCODINGS = {
    "png": Encoding(".png", encode_png),
    "jpeg": Encoding(".jpg", encode_jpeg),
    "webp": Encoding(".webp", encode_webp),
}


def format_file_stem(index: int) -> str:
    """Return the file name of the generated image `index`, without a suffix."""
    return f"{index:09}"


def _to_contiguous(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
