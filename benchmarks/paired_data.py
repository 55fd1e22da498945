"""Build three paired datasets from Fashion-MNIST, for conditions.py.

OUTPUT/edges    an edge image of a garment, paired with the garment
OUTPUT/scenes   a segmentation mask of up to four garments on a 48 px canvas, paired with that scene
OUTPUT/traits   garments, with a table of each one's class, brightness and width
"""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.support.commands import make_parser
from cgan_data.loading.dataset import load_dataset

PAIR_COUNTS = {"train": 12_000, "test": 1000}
SCENE_SIZE, GARMENT_SIZE = 48, 24


def detect_edges(garment):
    """Return an image that is white where the gradient magnitude of `garment` exceeds 55."""
    gradient_y, gradient_x = np.gradient(np.pad(garment, 1).astype(np.float32))
    return np.where(np.hypot(gradient_y, gradient_x)[1:-1, 1:-1] > 55, 255, 0).astype(np.uint8)


def compose_scene(garments, labels, rng):
    """Return a scene and its mask, which is 0 for the background and 1 + label for a garment. Garments may overlap."""
    image, mask = np.zeros((2, SCENE_SIZE, SCENE_SIZE), np.uint8)
    for index in rng.integers(len(labels), size=rng.integers(2, 5)):
        garment = Image.fromarray(garments[index]).resize((GARMENT_SIZE, GARMENT_SIZE), Image.Resampling.LANCZOS)
        thresholded = garment.point(lambda level: 255 * (level > 20))
        is_foreground = np.asarray(thresholded.filter(ImageFilter.MaxFilter).filter(ImageFilter.MinFilter)) > 0
        region = tuple(
            slice(start, start + GARMENT_SIZE) for start in rng.integers(SCENE_SIZE - GARMENT_SIZE + 1, size=2)
        )
        image[region][is_foreground], mask[region][is_foreground] = (
            np.asarray(garment)[is_foreground],
            labels[index] + 1,
        )
    return image, mask


def compute_attributes(garment, label):
    is_foreground = garment > 20
    return [
        *np.eye(10, dtype=int)[label],
        round(float(garment[is_foreground].mean()), 1),
        int(is_foreground.any(axis=0).sum()),
    ]


def write_png(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, compress_level=1)


def write_datasets(source, output_directory):
    rng, table_rows = np.random.default_rng(0), []
    for split, count in PAIR_COUNTS.items():
        data = load_dataset(source, held_out=split == "test")
        garments = data.images[..., 0]
        for index in range(count):
            name, (image, mask) = f"{index:05}.png", compose_scene(garments, data.labels, rng)
            write_png(detect_edges(garments[index]), output_directory / "edges" / split / "input" / name)
            write_png(garments[index], output_directory / "edges" / split / "target" / name)
            write_png(image, output_directory / "scenes" / split / "image" / name)
            write_png(mask, output_directory / "scenes" / split / "mask" / name)
            write_png(garments[index], output_directory / "traits" / split / name)
            table_rows.append([f"{split}/{name}", split, *compute_attributes(garments[index], data.labels[index])])
    class_names = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
    with (output_directory / "traits" / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file", "split", *class_names, "brightness", "width"], *table_rows])


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("source", type=Path, help="the Fashion-MNIST directory")
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT")
    write_datasets(**vars(parser.parse_args()))
