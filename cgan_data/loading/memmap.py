"""Arrays of decoded images, either in memory or in a memory-mapped file, which may be larger than memory."""

import math
import os
import shutil
from pathlib import Path
from typing import Literal

import numpy as np

from cgan_base.errors import InputError

MAX_ARRAY_BYTES = 16 * 2**30

_CHUNK_BYTES = 4 * 2**20


def allocate_images(count: int, shape: tuple[int, ...], file: Path | None) -> np.ndarray:
    """Return uninitialized uint8 [count, *shape], mapped to `file`, or in memory if `file` is None."""
    required_bytes, available_bytes = (
        count * math.prod(shape),
        shutil.disk_usage(file.parent).free if file else MAX_ARRAY_BYTES,
    )
    if required_bytes > available_bytes:
        storage = f"disk space in {file.parents[1]} (set by CGAN_CACHE)" if file else "memory"
        raise InputError(
            f"{count:,} images of {shape[1]}x{shape[0]} need {required_bytes / 2**30:.1f} GiB of {storage}; "
            f"{available_bytes / 2**30:.1f} GiB are available. Use fewer images, or train with a smaller --size."
        )
    if file is None:
        return np.empty((count, *shape), np.uint8)
    with file.open("wb") as stream:
        if hasattr(os, "posix_fallocate"):  # On a full disk, a write to a sparse mapping raises SIGBUS.
            os.posix_fallocate(stream.fileno(), 0, max(required_bytes, 1))
        else:
            stream.truncate(required_bytes)
    return open_memmap(file, (count, *shape), "r+")


def open_memmap(file: Path, shape: tuple[int, ...], mode: Literal["r", "r+"] = "r") -> np.ndarray:
    return np.asarray(np.memmap(file, np.uint8, mode, shape=shape)) if shape[0] else np.empty(shape, np.uint8)


def compact_in_place(pixels: np.ndarray, indices: np.ndarray, file: Path | None) -> np.ndarray:
    """Move the images at the ascending `indices` to the start of `pixels`, truncate `file`, and return them."""
    chunk_size = max(_CHUNK_BYTES // math.prod(pixels.shape[1:]), 1)
    for start in range(0, len(indices) if len(indices) < len(pixels) else 0, chunk_size):
        pixels[start : min(start + chunk_size, len(indices))] = pixels[indices[start : start + chunk_size]]
    if file:
        with file.open("r+b") as stream:
            stream.truncate(pixels[: len(indices)].nbytes)
            os.fsync(stream.fileno())
    return pixels[: len(indices)]
