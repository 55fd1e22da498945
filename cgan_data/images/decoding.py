"""Decodes image files to uint8 [H, W, C] with one or three channels, applying the EXIF orientation."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, TiffImageFile

from cgan_data.images.color_profiles import convert_to_srgb
from cgan_data.images.image_file import ImageFile
from cgan_data.images.transforms import Shape

Palette = dict[int, tuple[int, ...]]
"""The RGB color of each index."""

COMMON_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".pgm", ".ppm")
SUFFIXES = (*COMMON_SUFFIXES, ".jp2", ".j2k", ".jpx", ".jpf", ".jpe", ".mpo", ".pbm", ".pnm", ".tga", ".pcx", ".dib")
UNSUPPORTED_FORMATS = {
    suffix: name
    for name, suffixes in {
        "HEIC": ".heic .heif .hif",
        "DICOM": ".dcm .dicom .ima",
        "JPEG XL": ".jxl",
        "OpenEXR": ".exr",
        "Radiance HDR": ".hdr",
        "NIfTI": ".nii",
        "SVG": ".svg",
        "camera raw": ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2",
    }.items()
    for suffix in suffixes.split()
}
"""Image formats that are reported as unreadable, by suffix."""
DECODE_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)
"""The exceptions that the decoders raise for a corrupt or oversized file."""
MAX_PIXELS = 150_000_000

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_GREY_MODES = ("1", "L", "LA")
_COMMON_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF")
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def infer_bit_depth(max_value: int) -> int:
    """Return the smallest common bit depth that represents `max_value`. 16-bit files often contain 10 or 12 bits."""
    return next(depth for depth in _BIT_DEPTHS if max_value < 2**depth)


def convert_to_8_bits(pixels_16_bit: np.ndarray, depth: int) -> np.ndarray:
    return np.rint(np.minimum(pixels_16_bit * np.float32(255 / (2**depth - 1)), 255)).astype(np.uint8)


def read_stored_size(image_file: ImageFile) -> tuple[int, int]:
    """Return (height, width) before the EXIF rotation. Reads only the header, and only of a common format."""
    with _open_image(image_file, _COMMON_FORMATS) as image:
        return image.height, image.width


def inspect_image(image_file: ImageFile) -> tuple[Shape, int | None]:
    """Return the shape that `decode` would give and, for a 16-bit image, its maximum value, which requires decoding."""
    with _open_image(image_file) as image:
        (width, height), pixels_16_bit = image.size, _decode_16_bit_pixels(image, image_file)
        if (
            _get_orientation(image) in _TRANSPOSED_ORIENTATIONS and image.format != "TIFF"
        ):  # Pillow transposes a TIFF's size.
            width, height = height, width
        width //= 1 if image_file.half is None else 2
        if pixels_16_bit is None:
            return (height, width, 1 if image.mode in _GREY_MODES else 3), None
    channels = 1 if pixels_16_bit.shape[2] < 3 else 3
    return (height, width, channels), int(pixels_16_bit[..., :channels].max())


def decode(image_file: ImageFile, depth: int = 16, manage_color: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 pixels with transparent parts on white, and the values that identify the image.

    With `manage_color`, an ICC profile is applied and a 16-bit min-is-white TIFF is inverted. The identifying values
    depend neither on that nor on `depth`, so fingerprints do not change with the color management library.
    """
    with _open_image(image_file) as image:
        pixels_16_bit, orientation = _decode_16_bit_pixels(image, image_file), _get_orientation(image)
        profile = image.info.get("icc_profile") if manage_color else None
        if pixels_16_bit is None:
            ImageOps.exif_transpose(image, in_place=True)
            identity, converted = _crop_half(composite_alpha(image), image_file), convert_to_srgb(image, profile)
            return identity if converted is image else _crop_half(composite_alpha(converted), image_file), identity
        is_min_white = isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
    channels = 1 if pixels_16_bit.shape[2] < 3 else 3
    colors = convert_to_8_bits(pixels_16_bit[..., :channels], depth)
    layers = np.dstack(
        [
            255 - colors if is_min_white and manage_color else colors,
            convert_to_8_bits(pixels_16_bit[..., channels:], 16),
        ]
    )
    image_8_bit = convert_to_srgb(Image.fromarray(layers[..., 0] if layers.shape[2] == 1 else layers), profile)
    image_8_bit.getexif()[ExifTags.Base.Orientation] = orientation
    return _crop_half(composite_alpha(ImageOps.exif_transpose(image_8_bit)), image_file), pixels_16_bit


def _crop_half(pixels: np.ndarray, image_file: ImageFile) -> np.ndarray:
    """Return the half that `image_file` selects, if any. If the width is odd, the middle column is in neither half."""
    width = pixels.shape[1] // 2
    return pixels if image_file.half is None else pixels[:, -width:] if image_file.half else pixels[:, :width]


def decode_mask(image_file: ImageFile) -> tuple[np.ndarray, Palette]:
    """Return a mask's stored values as uint8 [H, W], and the palette color of each value in use if it has a palette."""
    with _open_image(image_file) as image:
        if image.format in _LOSSY_FORMATS:
            raise ValueError(f"{image.format} changes a mask's values; save masks as PNG")
        if _has_16_bits(image) and not image.mode.startswith("I"):
            raise ValueError("a mask must be an index or palette image, not 16-bit color")
        ImageOps.exif_transpose(image, in_place=True)
        values, palette = np.atleast_3d(np.asarray(image)), image.getpalette() or []
    values = values[..., : 1 if values.shape[2] < 3 else 3]
    if (values != values[..., :1]).any():
        raise ValueError("it is in color, but a mask must be an index or palette image")
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 255:
        raise ValueError("a mask's values must be integers from 0 to 255")
    indices = values[..., 0].astype(np.uint8)
    used_indices = np.unique(indices).tolist() if palette else []
    return indices, {index: tuple(palette[3 * index : 3 * index + 3]) for index in used_indices}


def composite_alpha(image: Image.Image) -> np.ndarray:
    """Return uint8 [H, W, C], with transparent pixels composited on white."""
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


@contextmanager
def _open_image(image_file: ImageFile, formats: tuple[str, ...] | None = None) -> Iterator[Image.Image]:
    if image_file.content is None and (name := UNSUPPORTED_FORMATS.get(Path(image_file.name).suffix.lower())):
        raise ValueError(f"cgan does not decode {name}; convert it to PNG")
    with (
        warnings.catch_warnings(action="ignore"),
        Image.open(
            image_file.name if image_file.content is None else BytesIO(image_file.content), formats=formats
        ) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}x{image.height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels")
        yield image


def _has_16_bits(image: Image.Image) -> bool:
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(BITSPERSAMPLE, ())
    return isinstance(image, PngImageFile) and any(";16" in str(tile.args) for tile in image.tile)


def _get_orientation(image: Image.Image) -> int:
    """A PNG's EXIF data may follow its pixels, so this may decode them. `_has_16_bits` must be called before."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _decode_16_bit_pixels(image: Image.Image, image_file: ImageFile) -> np.ndarray | None:
    """Return the stored uint16 [H, W, 1 to 4], or None for an 8-bit image. Pillow would truncate color to 8 bits."""
    if not _has_16_bits(image) and not image.mode.startswith(("I", "F")):
        return None
    if image.format in ("PNG", "TIFF") and image.mode not in ("F", "CMYK"):
        content = image_file.content or Path(image_file.name).read_bytes()
        pixels_16_bit = np.atleast_3d(
            imagecodecs.png_decode(content) if image.format == "PNG" else imagecodecs.tiff_decode(content)
        )
        if (
            isinstance(image, TiffImageFile)
            and image.tag_v2.get(PLANAR_CONFIGURATION) == 2
            and image.mode.startswith("RGB")
        ):
            pixels_16_bit = np.moveaxis(pixels_16_bit, 0, 2)
    else:
        pixels_16_bit = np.atleast_3d(np.asarray(image))
    if (
        pixels_16_bit.dtype.kind not in "iu"
        or pixels_16_bit.shape[2] > 4
        or image.mode == "CMYK"
        or pixels_16_bit.min() < 0
        or pixels_16_bit.max() >= 2**16
    ):
        raise ValueError("its pixels are not grey or RGB values from 0 to 65,535; convert it to 8 or 16 bits")
    return pixels_16_bit.astype(np.uint16)
