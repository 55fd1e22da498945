"""Grey detection, min-is-white TIFF and ICC profiles, none of which apply under split rule version 1."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.fixture
def class_directory(tmp_path):
    (tmp_path / "a").mkdir()
    return tmp_path / "a"


def load_current_and_legacy(class_directory):
    """Both loads share one cache, and must agree on the identity of a single image."""
    current, legacy = (
        load_dataset(class_directory.parent, split_rule=rule) for rule in (None, SplitRule.from_dict(None))
    )
    assert current.fingerprint == legacy.fingerprint
    return current.images[0].astype(int), legacy.images[0].astype(int)


@pytest.mark.parametrize("name", ["0.png", "0.jpg", "0.webp", "0.gif", "0.jp2"])
def test_grey_stored_as_rgb_is_grey(class_directory, name):
    Image.fromarray(RAMP).convert("RGB").save(class_directory / name, quality=95)
    images = load_dataset(class_directory.parent).images
    assert images.shape == (1, 16, 16, 1) and np.abs(images[0, ..., 0] - RAMP.astype(int)).max() <= 4


def test_one_color_image_or_a_stored_run_keeps_three_channels(class_directory):
    images = np.stack([np.dstack([RAMP + index] * 3) for index in range(20)])
    assert load_dataset((images, [0] * 20)).shape == (16, 16, 1)
    assert load_dataset((images, [0] * 20), split_rule=SplitRule.from_dict(None)).shape == (16, 16, 3)
    images[-1, 0, 0, 0] += 9
    for index, image in enumerate(images):
        Image.fromarray(image).save(class_directory / f"{index:02}.png")
    assert load_dataset(class_directory.parent).shape == load_dataset((images, [0] * 20)).shape == (16, 16, 3)


@pytest.mark.parametrize(("depth", "byte_order"), [(8, "<"), (12, "<"), (16, "<"), (16, ">")])
def test_min_is_white_tiff_is_inverted(class_directory, depth, byte_order):
    values = np.rint(RAMP * ((2**depth - 1) / 255)).astype(np.uint8 if depth == 8 else np.uint16)
    tifffile.imwrite(class_directory / "0.tif", values, photometric="miniswhite", byteorder=byte_order)
    current, legacy = load_current_and_legacy(class_directory)
    assert (current[..., 0] == 255 - RAMP).all() and (legacy[..., 0] == (255 - RAMP if depth == 8 else RAMP)).all()


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB", "RGBA", "P"])
def test_linear_icc_profile_is_converted_to_srgb(class_directory, mode):
    is_grey = mode in ("L", "I;16")
    srgb_primaries = [0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1]
    profile = imagecodecs.cms_profile(
        "gray" if is_grey else "rgb", whitepoint=[0.3127, 0.329, 1], primaries=srgb_primaries, gamma=1.0
    )
    linear = np.full((8, 8, 1), 128, np.uint8) if is_grey else np.full((8, 8, 3), (128, 51, 255), np.uint8)
    image = Image.fromarray(linear.squeeze() * np.uint16(257) if mode == "I;16" else linear.squeeze())
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(class_directory / "0.png", icc_profile=profile)
    current, legacy = load_current_and_legacy(class_directory)
    expected = 255 * (1.055 * (linear / 255) ** (1 / 2.4) - 0.055)
    assert np.abs(current - expected).max() <= 1.5 and (legacy == linear).all()


@pytest.mark.parametrize("profile", [b"corrupt", imagecodecs.cms_profile("gray", gamma=1.0)], ids=["corrupt", "grey"])
def test_unusable_icc_profile_is_ignored(class_directory, profile):
    Image.new("RGB", (8, 8), (128, 51, 255)).save(class_directory / "0.png", icc_profile=profile)
    assert (load_dataset(class_directory.parent).images == (128, 51, 255)).all()
