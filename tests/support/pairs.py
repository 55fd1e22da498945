"""A small paired dataset: 16x20 images of one bright box, with conditions that give the box's position."""

import numpy as np
from PIL import Image

PRESETS = {"input": "pix2pix", "mask": "spade", "vector": "vector"}
SMALL_SETTINGS = {"width": 8, "d_width": 8, "batch_size": 8, "z_dim": 8}


def make_box_dataset(count, seed=0):
    """Return the images and their conditions by type. A mask is 7 in a dim box, 255 in a bright one, else 0."""
    random = np.random.default_rng(seed)
    top, left, bright = random.integers(0, (9, 13, 2), (count, 3)).T
    rows, columns = np.arange(16) - top[:, None], np.arange(20) - left[:, None]
    inside = ((rows >= 0) & (rows < 8))[:, :, None] & ((columns >= 0) & (columns < 8))[:, None, :]
    level = (np.where(bright, 220, 120) + random.integers(-25, 25, count))[:, None, None]
    images = np.where(inside, level, 20) + random.integers(-9, 9, inside.shape)
    masks = (inside * np.where(bright, 255, 7)[:, None, None]).astype(np.uint8)
    inputs = np.stack([255 * inside, masks, 90 + 0 * masks], axis=3).astype(np.uint8)
    vectors = np.stack([top, 100.0 * left, bright], axis=1).astype(np.float32)
    return images.astype(np.uint8)[..., None], {"input": inputs, "mask": masks, "vector": vectors}


def save_images(directory, arrays, name="{:03}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, array in enumerate(arrays):
        Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).save(directory / name.format(index))
    return directory
