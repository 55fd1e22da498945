"""Interpolate between the images of two seeds, and write an image grid with one row per class."""

import argparse

import numpy as np
from PIL import Image

from cgan_serve import Sampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="demo", help="a model with classes, normal noise and uint8 output")
parser.add_argument("--seeds", nargs=2, type=int, default=[1, 2])
parser.add_argument("--steps", type=int, default=12, help="the number of images per row")
parser.add_argument("--out", default="interpolation.png")
options = parser.parse_args()

sampler = Sampler(options.model)
first_z, last_z = (sampler.get_noise(1, seed=seed) for seed in options.seeds)
# The squares of cosine and sine add up to 1, so every z has the variance that the generator was trained on.
# Linear interpolation would halve the variance at the midpoint.
angles = np.linspace(0, np.pi / 2, options.steps)[:, None]
z = np.cos(angles) * first_z + np.sin(angles) * last_z

rows = [np.hstack(sampler.sample([name] * options.steps, z=z)) for name in sampler.classes[:10]]
Image.fromarray(np.vstack(rows).squeeze()).save(options.out)
print(f"Wrote {options.out}")
