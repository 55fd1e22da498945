"""Measure whether synthetic data helps a classifier with rare classes.

Reduces each odd label of DATA to 100 training images, trains and exports a model with the default settings, and trains
the classifier of `cgan eval` on several mixtures of real and synthetic images.
"""

from pathlib import Path

import numpy as np
import torch

from benchmarks.support.commands import make_parser
from benchmarks.support.experiments import SEEDS, make_process_pool
from benchmarks.support.markdown import print_header, print_row
from cgan_data.loading.dataset import load_dataset
from cgan_eval.networks.cnn_training import train_cnn
from cgan_eval.networks.recipe import make_recipe
from cgan_export import export
from cgan_serve import generate
from cgan_train import train

RARE_CLASS_SIZE, CLASSIFIER_STEPS = 100, 1000


def write_imbalanced_dataset(source, path):
    training_set, test_set = load_dataset(source), load_dataset(source, held_out=True)
    indices = np.concatenate(
        [
            np.flatnonzero(training_set.labels == label)[: RARE_CLASS_SIZE if label % 2 else None]
            for label in range(len(training_set.classes))
        ]
    )
    arrays = {
        "x_train": training_set.images[indices],
        "y_train": training_set.labels[indices],
        "x_test": test_set.images,
        "y_test": test_set.labels,
    }
    np.savez(path, **arrays, classes=training_set.classes)


def measure_class_recalls(images, labels, data, seed):
    torch.set_num_threads(1)
    test_set = load_dataset(data, held_out=True)
    recipe = make_recipe(test_set.shape, len(load_dataset(data).labels), CLASSIFIER_STEPS)
    classifier = train_cnn(images, labels, len(test_set.classes), recipe, seed=seed)
    predictions = classifier.predict(test_set.images)[1].argmax(dim=1).numpy()
    return np.bincount(test_set.labels, predictions == test_set.labels) / test_set.counts


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("work_directory", type=Path, help="the directory for the datasets and the run")
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    options.work_directory.mkdir(exist_ok=True)
    write_imbalanced_dataset(options.data, data := options.work_directory / "imbalanced.npz")
    training_set = load_dataset(data)
    model = export(train(data, options.work_directory / "run", steps=options.steps, seed=0)).path
    max_class_size = max(training_set.counts)

    def add_synthetic_images(**count_options):
        generate(model, options.work_directory / "synthetic", format="npz", seed=0, force=True, **count_options)
        synthetic = np.load(options.work_directory / "synthetic/train-00000.npz")
        images = np.concatenate([training_set.images, synthetic["images"]])
        return images, np.concatenate([training_set.labels, synthetic["labels"]])

    oversampled_indices = np.concatenate(
        [
            np.resize(np.flatnonzero(training_set.labels == label), max_class_size)
            for label in range(len(training_set.classes))
        ]
    )
    mixtures = {
        "Real only": (training_set.images, training_set.labels),
        "Oversampled": (training_set.images[oversampled_indices], training_set.labels[oversampled_indices]),
        "Synthetic in rare classes": add_synthetic_images(balance=data),
        "Synthetic in all, to 1.5x": add_synthetic_images(
            counts=dict(enumerate(max_class_size * 3 // 2 - count for count in training_set.counts))
        ),
        "Synthetic in all, to 3x": add_synthetic_images(
            counts=dict(enumerate(max_class_size * 3 - count for count in training_set.counts))
        ),
    }
    print_header("Training set", *training_set.classes, "Rare", "Common", "All, by seed")
    with make_process_pool() as pool:
        futures = {
            name: [pool.submit(measure_class_recalls, *mixture, data, seed) for seed in SEEDS]
            for name, mixture in mixtures.items()
        }
        for name, seed_futures in futures.items():
            runs = np.array([future.result() for future in seed_futures])
            cells = [f"{value:.2f}" for value in (*runs.mean(axis=0), runs[:, 1::2].mean(), runs[:, ::2].mean())]
            print_row(name, *cells, ", ".join(f"{run.mean():.3f}" for run in runs))


if __name__ == "__main__":
    main()
