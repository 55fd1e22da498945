"""Writes directory trees of small, distinct images, and identifies the images in a loaded dataset."""

import hashlib
from pathlib import Path

import numpy as np

from cgan_data.images.encoding import encode_png
from cgan_data.loading.dataset import load_dataset


def make_pixels(name):
    """Return uint8 [8, 8, 3] noise that is unique to `name`."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(192), np.uint8).reshape(8, 8, 3)


def write_tree(root, paths):
    """Write each path as a PNG file, whatever its suffix. A tuple (path, text) is a text file."""
    for entry in paths:
        path, text = entry if isinstance(entry, tuple) else (entry, None)
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).write_bytes(encode_png(make_pixels(path)) if text is None else text.encode())
    return root


def load_labels(data, paths, **options):
    """Return the training and the held-out split, each as a dict from image path to class name."""
    paths_by_content = {make_pixels(path).tobytes(): path for path in paths if isinstance(path, str)}
    splits = []
    for held_out in (False, True):
        dataset = load_dataset(data, held_out=held_out, threads=1, **options)
        names = [dataset.classes[label] if dataset.classes else None for label in dataset.labels]
        splits.append(
            {paths_by_content[image.tobytes()]: name for image, name in zip(dataset.images, names, strict=True)}
        )
        assert len(splits[-1]) == len(dataset.images)
    return splits


def count_items(dataset, role, unit="file"):
    return sum(entry.item_count for entry in dataset.inventory if (entry.role, entry.unit) == (role, unit))


def get_labeled_images(dataset):
    """Return the set of (pixel bytes, class name) pairs in `dataset`."""
    pairs = zip(dataset.images, dataset.labels, strict=True)
    return {(image.tobytes(), dataset.classes[label]) for image, label in pairs}
