"""Compare the conditioning methods on classes that overlap. Every run uses the `disks` preset.

    python benchmarks/overlap.py disks        16x16 disks whose radius depends on the class
    python benchmarks/overlap.py gaussians    three one-dimensional Gaussians, under two losses

A run on the disks that collapses is reported on stderr, and its scores are NaN.
"""

import tempfile
from itertools import count, product

import numpy as np
import torch

from benchmarks.support.commands import make_parser
from benchmarks.support.experiments import SEEDS, make_process_pool, try_training
from benchmarks.support.markdown import print_header, print_row
from cgan_data.formats import disks
from cgan_data.images.transforms import to_pixels
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine.step import Gan
from cgan_train.networks.discriminators.conditioning import HEADS
from cgan_train.storage.checkpoint import Checkpoint
from cgan_train.torch_state import isolate_torch_state

CLASS_COUNT = 3
QUANTILES = np.linspace(0.005, 0.995, 100)
MEANS, STDS = torch.tensor([0.0, 3, 6]), torch.tensor([1.0, 2, 3])
OFFSET, SCALE = 4, 16  # Maps the Gaussians into tanh's range.


def split_by_class(values, labels):
    return [values[labels == label] for label in range(CLASS_COUNT)]


def compute_mean_wasserstein(actual, expected):
    differences = [np.quantile(a, QUANTILES) - np.quantile(b, QUANTILES) for a, b in zip(actual, expected, strict=True)]
    return np.abs(differences).mean()


def estimate_radii(images, labels):
    """Return the fraction of valid images and, per class, their radii as estimated from the area.

    An image is valid if its RMS distance to an ideal disk is under 0.2, with pixel values in [-1, 1].
    """
    intensity, coordinates = images[..., 0] / 255, np.arange(disks.SIDE) + 0.5
    area = intensity.sum(axis=(1, 2)).clip(1e-6)
    center = (
        np.stack([intensity.sum(axis=2) @ coordinates, intensity.sum(axis=1) @ coordinates], axis=1) / area[:, None]
    )
    radius = np.sqrt(area / np.pi)
    residuals = (2 * (disks.render(radius, center)[..., 0] / 255 - intensity)).reshape(len(intensity), -1)
    is_valid = np.sqrt(np.square(residuals).mean(axis=1)) < 0.2
    return is_valid.mean(), split_by_class(radius[is_valid], labels[is_valid])


def score_disks(images, labels):
    """Return the valid fraction, the Bayes accuracy, each class's standard deviation, and W1 to the training radii."""
    valid_fraction, radii = estimate_radii(images, labels)
    if min(map(len, radii)) < 2:
        return [valid_fraction, *[np.nan] * 5]
    real_split = disks.generate_dataset().train
    bayes_accuracy = np.mean(
        [(np.abs(r[:, None] - disks.MEAN_RADII).argmin(axis=1) == k).mean() for k, r in enumerate(radii)]
    )
    return [
        valid_fraction,
        bayes_accuracy,
        *(r.std() for r in radii),
        compute_mean_wasserstein(radii, estimate_radii(real_split.images, real_split.labels)[1]),
    ]


@torch.no_grad()
def sample_generator(generator, z_dim, per_class):
    labels = torch.arange(CLASS_COUNT).repeat(per_class)
    z = torch.randn(len(labels), z_dim, generator=torch.Generator().manual_seed(0))
    return generator(z, labels).numpy(), labels.numpy()


def train_on_disks(settings, steps, seed):
    with tempfile.TemporaryDirectory() as run_directory:
        path = try_training(disks.NAME, run_directory, preset="disks", steps=steps, seed=seed, settings=settings)
        if path is None:
            return [np.nan] * 6
        checkpoint = Checkpoint.load(path)
    images, labels = sample_generator(checkpoint.generator, checkpoint.architecture.z_dim, 2000)
    return score_disks(to_pixels(images), labels)


def sample_gaussians(batch_size):
    labels = torch.randint(CLASS_COUNT, (batch_size,))
    return (torch.normal(MEANS[labels], STDS[labels]).view(-1, 1, 1, 1) - OFFSET) / SCALE, labels


def score_gaussians(values, labels):
    """Return each class's mean and standard deviation, and W1 to the true distributions."""
    actual = split_by_class(values.ravel() * SCALE + OFFSET, labels)
    expected = (MEANS[:, None] + STDS[:, None] * torch.special.ndtri(torch.linspace(1e-5, 1 - 1e-5, 10**5))).numpy()
    return [*(x.mean() for x in actual), *(x.std() for x in actual), compute_mean_wasserstein(actual, expected)]


def train_on_gaussians(settings, steps, seed):
    """Treat each value as a 1x1 image. `train` rejects that size, so this calls the training step directly."""
    config = resolve_config(read_preset("disks", settings), (1, 1, 1))
    with isolate_torch_state(seed, 1):
        gan = Gan(config, config.build_architecture((1, 1, 1), CLASS_COUNT))
        batches = (sample_gaussians(config.batch_size) for _ in count())
        for step in range(steps):
            gan.step(batches, step / steps)
            gan.ema.update(step + 1)
        generator = gan.ema.copy_with_calibrated_batch_norm(torch.arange(CLASS_COUNT), config.z_dim, config.batch_size)
    return score_gaussians(*sample_generator(generator, config.z_dim, 10_000))


def print_scores(name, seed_scores):
    """Print the mean of each metric over the seeds, followed by each seed's W1."""
    cells = [f"{mean:.2f}" for mean in np.mean(seed_scores, axis=0)[:-1]]
    print_row(name, *cells, ", ".join(f"{scores[-1]:.3f}" for scores in seed_scores))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data", choices=["disks", "gaussians"])
    parser.add_argument("methods", nargs="*", help="values of the `conditioning` setting")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    overrides = dict(setting.split("=") for setting in options.set)
    std_columns = [f"Std {label}" for label in range(CLASS_COUNT)]
    if options.data == "disks":
        train_and_score, variants = train_on_disks, [{"conditioning": method} for method in options.methods or HEADS]
        print_header("Method", "Valid", "Bayes accuracy", *std_columns, "W1 by seed")
        real_split = disks.generate_dataset().held_out
        print_scores("real data", [score_disks(real_split.images, real_split.labels)])
    else:
        pairs = product(("cross_entropy", "hinge"), options.methods or ("acgan", "tacgan", "projection"))
        train_and_score = train_on_gaussians
        variants = [{"loss": loss, "conditioning": method} for loss, method in pairs]
        print_header("Loss, method", *(f"Mean {label}" for label in range(CLASS_COUNT)), *std_columns, "W1 by seed")
        torch.manual_seed(0)
        print_scores("real data", [score_gaussians(*(tensor.numpy() for tensor in sample_gaussians(30_000)))])
    with make_process_pool() as pool:
        futures = [
            [pool.submit(train_and_score, variant | overrides, options.steps, seed) for seed in SEEDS]
            for variant in variants
        ]
        for variant, seed_futures in zip(variants, futures, strict=True):
            print_scores(", ".join(variant.values()), [future.result() for future in seed_futures])


if __name__ == "__main__":
    main()
