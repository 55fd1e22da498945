"""Measure the default preset's utility after ten minutes of training, or compare methods at equal training time.

    python benchmarks/quality.py methods WORK_DIRECTORY FASHION [--docs]
    python benchmarks/quality.py default WORK_DIRECTORY NAME=DATA... [--seeds SEED...] [--docs]

`methods` scores on a validation split of the training images, so its results may be used to choose settings. `default`
scores on the test images with `cgan eval`. Finished runs are cached in WORK_DIRECTORY, and the tables include all of
them.
"""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed

from benchmarks.support.commands import make_parser
from benchmarks.support.experiments import SEEDS
from benchmarks.support.markdown import format_table, write_block
from cgan_base.hardware import get_cpu_count
from cgan_data.loading.dataset import load_dataset
from cgan_eval import evaluate
from cgan_eval.networks.cnn_training import train_cnn
from cgan_eval.networks.recipe import make_recipe
from cgan_eval.run import get_default_image_count
from cgan_export import export
from cgan_serve import Sampler
from cgan_train import train
from cgan_train.storage.checkpoint import Checkpoint

VALIDATION_SIZE, METHOD_MINUTES = 10_000, 2
METHODS = {
    "`default`": ("default", {}),
    "`coverage=0`": ("default", {"coverage": 0}),
    "`conditioning=projection`": ("default", {"conditioning": "projection"}),
    "`conditioning=acgan`": ("default", {"conditioning": "acgan"}),
    "`conditioning=adcgan`": ("default", {"conditioning": "adcgan"}),
    "`generator=plain`": ("default", {"generator": "plain"}),
    "`g_conditioning=joint`": ("default", {"g_conditioning": "joint"}),
    "The `plain` preset": ("plain", {}),
}


def load_or_compute(path, compute):
    """Return the JSON value cached at `path`. If there is none, call `compute` and cache its result."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def train_classifier(images, labels):
    return train_cnn(images, labels, int(labels.max()) + 1, make_recipe(images.shape[1:], len(labels)))


def shuffle_dataset(data):
    order = np.random.default_rng(0).permutation(len(data.labels))
    return data.images[order], data.labels[order]


def train_method(run_directory, images, labels, preset, settings):
    options = {"minutes": METHOD_MINUTES, "seed": 0, "threads": 1, "progress": False}
    return train((images, labels), run_directory, preset=preset, settings=settings, **options)


def compare_methods(work_directory, data):
    """Return the table of methods. Each trains on one thread, with as many parallel runs as there are cores."""
    images, labels = shuffle_dataset(load_dataset(data))
    validation = images[:VALIDATION_SIZE], labels[:VALIDATION_SIZE]
    images, labels = images[VALIDATION_SIZE:], labels[VALIDATION_SIZE:]
    checkpoints = Parallel(get_cpu_count())(
        delayed(train_method)(work_directory / f"method-{index}", images, labels, *method)
        for index, method in enumerate(METHODS.values())
    )
    image_count = get_default_image_count(images.shape[1:])
    images, labels = images[:image_count], labels[:image_count]
    real_classifier = train_classifier(images, labels)
    real_accuracy = real_classifier.compute_accuracy(*validation)

    def score_checkpoint(checkpoint):
        synthetic_images = Sampler(export(checkpoint).path).sample(labels, seed=0)
        utility = train_classifier(synthetic_images, labels).compute_accuracy(*validation) / real_accuracy
        return utility, real_classifier.compute_accuracy(synthetic_images, labels)

    rows = [["Real images", "", "1", f"{real_accuracy:.3f}"]]
    for name, checkpoint in zip(METHODS, checkpoints, strict=True):
        scores = load_or_compute(checkpoint.with_name("scores.json"), partial(score_checkpoint, checkpoint))
        rows.append([name, f"{Checkpoint.load(checkpoint).run['step']:,}", *(f"{score:.3f}" for score in scores)])
    return format_table(["Method", "Steps", "Utility", "Label accuracy"], rows)


def measure_gaussian_baseline(data):
    """Return the test accuracy of a classifier trained on samples of one full-covariance Gaussian per class."""
    (images, labels), test_set = shuffle_dataset(load_dataset(data)), load_dataset(data, held_out=True)
    target_labels, rng = labels[: get_default_image_count(images.shape[1:])], np.random.default_rng(0)
    synthetic_images = np.empty((len(target_labels), *images.shape[1:]), np.uint8)
    for label in np.unique(target_labels):
        real_images = images[labels == label].reshape((labels == label).sum(), -1).astype(np.float32)
        sample_count = (target_labels == label).sum()
        weights = rng.standard_normal((sample_count, len(real_images)), np.float32) / len(real_images) ** 0.5
        samples = real_images.mean(axis=0) + weights @ (real_images - real_images.mean(axis=0))
        synthetic_images[target_labels == label] = samples.round().clip(0, 255).reshape(-1, *images.shape[1:])
    return train_classifier(synthetic_images, target_labels).compute_accuracy(test_set.images, test_set.labels)


def train_and_evaluate(run_directory, data, seed):
    checkpoint = train(data, run_directory, seed=seed, progress=False)
    scores = evaluate(export(checkpoint).path, data, features="none", progress=False)
    return {
        "steps": Checkpoint.load(checkpoint).run["step"],
        "utility": scores.utility.ratio,
        "real": scores.utility.real,
        "labels": scores.label_accuracy.synthetic,
        "passed": scores.passed,
    }


def evaluate_default_preset(work_directory, datasets, seeds):
    """Return the full table and the README's summary table."""
    rows, summary_rows = [], []
    for name, data in datasets.items():
        for seed in seeds:
            run_directory = work_directory / f"{name}-{seed}"
            scores = load_or_compute(
                work_directory / f"{run_directory.name}.json", partial(train_and_evaluate, run_directory, data, seed)
            )
            print(name, scores, flush=True)
        runs = [json.loads(path.read_text()) for path in sorted(work_directory.glob(f"{name}-[0-9]*.json"))]
        gaussian_accuracy = load_or_compute(
            work_directory / f"{name}-gaussian.json", partial(measure_gaussian_baseline, data)
        )
        utility, real_accuracy, label_accuracy = (
            statistics.median(run[key] for run in runs) for key in ("utility", "real", "labels")
        )
        by_seed = ", ".join(f"{run['utility']:.3f} ({run['steps']:,})" for run in runs)
        passed = f"{sum(run['passed'] for run in runs)} of {len(runs)}"
        cells = (f"{value:.3f}" for value in (gaussian_accuracy / real_accuracy, label_accuracy, real_accuracy))
        rows.append([name, f"**{utility:.3f}**", by_seed, *cells, passed])
        summary_rows.append([name, f"{utility:.3f}", str(len(runs))])
    header = ["Data", "Utility", "Utility (steps) by seed", "Gaussian baseline", "Label accuracy", "Real accuracy"]
    return format_table([*header, "Passes `--check`"], rows), format_table(["Data", "Utility", "Runs"], summary_rows)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("experiment", choices=["methods", "default"])
    parser.add_argument("work_directory", metavar="WORK_DIRECTORY", type=Path)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS)
    parser.add_argument("--docs", action="store_true", help="write the tables into the docs")
    options = parser.parse_args()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    if options.experiment == "methods":
        blocks = [("docs/experiments.md", "methods", compare_methods(options.work_directory, *options.data))]
    else:
        full_table, summary_table = evaluate_default_preset(
            options.work_directory, dict(item.split("=", 1) for item in options.data), options.seeds
        )
        blocks = [("docs/benchmarks.md", "quality", full_table), ("README.md", "quality", summary_table)]
    print(blocks[0][2])
    for block in blocks if options.docs else ():
        write_block(*block)


if __name__ == "__main__":
    main()
