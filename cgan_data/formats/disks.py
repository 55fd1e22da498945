"""A built-in dataset of 16x16 disks. The radius depends on the class, and the classes overlap by a known amount."""

import numpy as np

from cgan_data.formats.common.raw_dataset import RawDataset, RawSplit

NAME = "disks"
MEAN_RADII, RADIUS_SPREAD = (3, 4, 5), 0.5
SIDE = 16

_SUBPIXELS_PER_SIDE = 4
_TRAIN_COUNT, _HELD_OUT_COUNT = 30_000, 6_000


def render(radius: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return uint8 [N, 16, 16, 1], the fraction of each pixel that a disk covers. `center` is [N, 2], as (y, x)."""
    coordinates = ((np.arange(SIDE * _SUBPIXELS_PER_SIDE) + 0.5) / _SUBPIXELS_PER_SIDE).reshape(
        SIDE, _SUBPIXELS_PER_SIDE
    )
    squared_dy, squared_dx = ((coordinates - center[:, axis, None, None]).astype(np.float32) ** 2 for axis in (0, 1))
    max_squared_dx = (radius**2).astype(np.float32)[:, None, None] - squared_dy
    subpixel_counts = np.zeros((len(radius), SIDE, SIDE), np.uint8)
    for row, column in np.ndindex(_SUBPIXELS_PER_SIDE, _SUBPIXELS_PER_SIDE):
        subpixel_counts += squared_dx[:, None, :, column] <= max_squared_dx[:, :, None, row]
    return np.rint(subpixel_counts * np.float32(255 / _SUBPIXELS_PER_SIDE**2)).astype(np.uint8)[..., None]


def generate_dataset() -> RawDataset:
    rng = np.random.RandomState(0)  # Its stream is the same in every numpy version.

    def make_split(count: int) -> RawSplit:
        labels = np.arange(count) % len(MEAN_RADII)
        radius = rng.normal(np.take(MEAN_RADII, labels), RADIUS_SPREAD).clip(1.5, 6.5)
        return RawSplit(render(radius, rng.uniform(6.5, 8.5, (count, 2))), labels)

    return RawDataset(
        tuple(f"radius {mean}" for mean in MEAN_RADII), make_split(_TRAIN_COUNT), make_split(_HELD_OUT_COUNT)
    )
