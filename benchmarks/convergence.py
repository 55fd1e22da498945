"""Compare FC-GAN with AC-GAN on the networks of the `fcgan` preset, with a width and step count that suit a CPU.

    python benchmarks/convergence.py DATA... --plot curves.png

Label accuracy and the Inception Score use the classifier of `cgan eval`, trained once per dataset. A run that collapses
is reported on stderr and scored on its last saved checkpoint.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.support.commands import make_parser
from benchmarks.support.experiments import SEEDS, make_process_pool, try_training
from benchmarks.support.markdown import print_header, print_row
from cgan_data.images.transforms import to_pixels
from cgan_data.loading.dataset import load_dataset
from cgan_eval.metrics.inception_score import compute_inception_score
from cgan_eval.metrics.parzen import compute_parzen_score
from cgan_eval.metrics.pixels import to_pixel_vectors
from cgan_eval.networks.cnn_training import train_cnn
from cgan_eval.networks.recipe import make_recipe

COLOR_BY_METHOD = {"acgan": "C1", "fcgan": "C0"}
SETTINGS = {"width": 16, "d_width": 8, "g_lr": 5e-4, "d_lr": 5e-4, "batch_norm": True, "dropout": 0}


@torch.no_grad()
def sample_checkpoint(checkpoint, count):
    labels = torch.arange(count) % len(checkpoint.classes)
    z = torch.randn(count, checkpoint.architecture.z_dim, generator=torch.Generator().manual_seed(0))
    batches = map(checkpoint.generator, z.split(100), labels.split(100))
    return np.concatenate([to_pixels(batch.numpy()) for batch in batches]), labels.numpy()


def compute_scores(classifier, held_out_images, images):
    """Return the Parzen log-likelihood of `held_out_images` under `images`, and the Inception Score of `images`."""
    log_likelihood = compute_parzen_score(to_pixel_vectors(held_out_images), to_pixel_vectors(images))[0]
    return log_likelihood, compute_inception_score(classifier.predict(images)[1])


def train_and_score(data, classifier, held_out_images, steps, method, seed):
    torch.set_num_threads(1)
    settings, checkpoints = SETTINGS | {"conditioning": method}, []
    with tempfile.TemporaryDirectory() as directory:
        try_training(
            data, directory, preset="fcgan", steps=steps, seed=seed, settings=settings, on_save=checkpoints.append
        )
        losses = np.genfromtxt(Path(directory, "losses.csv"), delimiter=",", names=True)
    accuracy = np.array(
        [
            (checkpoint.run["step"], classifier.compute_accuracy(*sample_checkpoint(checkpoint, 1000)))
            for checkpoint in checkpoints
        ]
    )
    images, _ = sample_checkpoint(checkpoints[-1], 10_000)
    return {
        "losses": losses,
        "accuracy": accuracy,
        "scores": compute_scores(classifier, held_out_images, images),
        "images": images[:30],
    }


def plot_curves(axes, name, method, results, steps_per_epoch):
    for index, result in enumerate(results):
        style = {"color": COLOR_BY_METHOD[method], "linewidth": 1, "label": None if index else method}
        for axis, key in zip(axes, ("d_loss", "g_loss"), strict=False):
            axis.plot(result["losses"]["step"] / steps_per_epoch, result["losses"][key], **style)
        axes[2].plot(result["accuracy"][:, 0] / steps_per_epoch, result["accuracy"][:, 1], **style)
    for axis, title, equilibrium_factor in zip(
        axes, ("D source loss", "G source loss", "label accuracy"), (2, 1, 0), strict=False
    ):
        axis.set(title=f"{name}: {title}", xlabel="epochs")
        if equilibrium_factor:
            axis.axhline(equilibrium_factor * np.log(2), color="grey", linestyle=":")
    axes[2].legend()


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", required=True, help="the image file for the training curves")
    options = parser.parse_args()
    figure = Figure((15, 3.2 * len(options.data)), layout="constrained")
    print_header("Data", "Method", "Label accuracy at 25%, 50% and 100% of the run", "Parzen", "Inception Score")
    for data, axes in zip(options.data, figure.subplots(len(options.data), 4, squeeze=False), strict=True):
        training_set, test_set = load_dataset(data), load_dataset(data, held_out=True)
        torch.manual_seed(0)
        recipe = make_recipe(training_set.shape, len(training_set.labels))
        classifier = train_cnn(training_set.images, training_set.labels, len(training_set.classes), recipe)
        held_out_images, training_images = (
            dataset.images[torch.randperm(len(dataset.labels))[:10_000].numpy()] for dataset in (test_set, training_set)
        )
        likelihood, score = compute_scores(classifier, held_out_images, training_images)
        real_accuracy = classifier.compute_accuracy(test_set.images, test_set.labels)
        print_row(data.stem, "real", f"{real_accuracy:.2f}", f"{likelihood:.0f}", f"{score:.2f}")
        run_method = partial(train_and_score, data, classifier, held_out_images, options.steps)
        with make_process_pool() as pool:
            futures = {method: [pool.submit(run_method, method, seed) for seed in SEEDS] for method in COLOR_BY_METHOD}
        grids = []
        for method, seed_futures in futures.items():
            results = [future.result() for future in seed_futures]
            report_steps = options.steps * np.array([0.25, 0.5, 1])
            accuracy = np.mean([np.interp(report_steps, *result["accuracy"].T) for result in results], axis=0)
            likelihoods, inception_scores = zip(*(result["scores"] for result in results), strict=True)
            cells = (
                ", ".join(format(value, format_spec) for value in row)
                for row, format_spec in ((accuracy, ".2f"), (likelihoods, ".0f"), (inception_scores, ".2f"))
            )
            print_row(data.stem, method, *cells)
            plot_curves(axes, data.stem, method, results, len(training_set.labels) / 100)
            grids.append(np.vstack([np.hstack(list(row)) for row in np.split(results[0]["images"], 3)]))
        axes[3].imshow(np.vstack([grids[0], np.full_like(grids[0][:6], 255), grids[1]]).squeeze(), cmap="gray")
        axes[3].set_title(" above ".join(COLOR_BY_METHOD))
        axes[3].axis("off")
        figure.savefig(options.plot, dpi=80)


if __name__ == "__main__":
    main()
