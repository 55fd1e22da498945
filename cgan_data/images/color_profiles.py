"""Converts images with an embedded ICC profile to sRGB."""

from functools import lru_cache
from io import BytesIO

from PIL import Image, ImageCms

_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
_COLOR_SPACES = {"L": "GRAY", "LA": "GRAY", "RGB": "RGB", "RGBA": "RGB", "P": "RGB", "PA": "RGB", "CMYK": "CMYK"}


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return `image` itself if `profile` is absent, sRGB, corrupt or for another color space, as browsers do."""
    color_space = _COLOR_SPACES.get(image.mode)
    if not isinstance(profile, bytes) or not color_space or not (transform := _build_transform(profile, color_space)):
        return image
    converted = transform.apply(image.convert(_MODES[color_space]))
    if color_space == "GRAY":
        converted = converted.convert("L")
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


@lru_cache(16)
def _build_transform(content: bytes, color_space: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(BytesIO(content))
        is_srgb = (profile.profile.profile_description or "").startswith("sRGB IEC")
        if is_srgb or profile.profile.xcolor_space.strip() != color_space:
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), _MODES[color_space], "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
