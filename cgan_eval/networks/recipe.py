"""Chooses the CNN's size, training budget and flips from the real training images."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from cgan_data.images.transforms import Shape
from cgan_eval.networks.cnn import is_small_grayscale
from cgan_eval.networks.cnn_training import CPU, FLIP_AXES, Recipe, train_cnn

_MIN_STEPS = 300
_PILOT_STEP_FRACTION, _MAX_PILOT_STEPS = 1 / 3, 200
_VALIDATION_INTERVAL, _MAX_VALIDATION_IMAGES = 5, 2000
_MIN_PROBABILITY_RATIO, _MAX_CLASS_PROBABILITY_DROP, _MIN_CLASS_IMAGES = 0.9, 0.4, 4


def make_recipe(shape: Shape, image_count: int, steps: int | None = None) -> Recipe:
    """Return the recipe, without flips, for `image_count` real images. Larger datasets get fewer epochs."""
    is_small = is_small_grayscale(shape)
    width, max_batch_size = (16, 64) if is_small else (32, 128)
    sample_count = 13 * image_count**0.75 if is_small else 26.6 * image_count**0.9
    batch_size = min(max_batch_size, 32 if image_count < 5000 else 64 if image_count < 20_000 else 128)
    default_steps = max(_MIN_STEPS, round(sample_count / batch_size))
    return Recipe(width=width, steps=steps or default_steps, batch_size=batch_size)


def get_pilot_steps(recipe: Recipe) -> int:
    return min(1 + int(_PILOT_STEP_FRACTION * recipe.steps), _MAX_PILOT_STEPS)


def choose_flips(
    images: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    recipe: Recipe,
    *,
    seed: int = 0,
    device: torch.device = CPU,
    on_step: Callable[[], object] = lambda: None,
) -> Recipe:
    """Return `recipe` with the flips that preserve the classes of the real training `images`.

    A short pilot run without flips leaves out a fifth of each class. A flip is used if that CNN recognizes those
    images about as well when they are flipped. Comparing a run with flips to one without would measure mostly the seed.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(labels))
    by_class = order[np.argsort(labels[order], kind="stable")]
    validation = rng.permutation(by_class[::_VALIDATION_INTERVAL])[:_MAX_VALIDATION_IMAGES]
    pilot_recipe = replace(recipe, steps=get_pilot_steps(recipe), flips=())
    indices = np.setdiff1d(order, validation)
    pilot = train_cnn(
        images, labels, class_count, pilot_recipe, indices=indices, seed=seed, device=device, on_step=on_step
    )
    validation_images, validation_labels = images[validation], labels[validation]

    def predict_label_probabilities(inputs: np.ndarray) -> np.ndarray:
        return pilot.predict(inputs)[1].softmax(dim=1).numpy()[np.arange(len(inputs)), validation_labels]

    probabilities, counts = predict_label_probabilities(validation_images), np.bincount(validation_labels)
    flips = []
    for flip, axis in FLIP_AXES.items():
        flipped = predict_label_probabilities(np.flip(validation_images, axis).copy())
        # A flip may exchange only a few classes, such as b and d, which barely changes the mean.
        class_drops = np.bincount(validation_labels, probabilities - flipped) / counts.clip(min=_MIN_CLASS_IMAGES)
        is_mean_preserved = flipped.mean() >= _MIN_PROBABILITY_RATIO * probabilities.mean()
        if is_mean_preserved and class_drops.max() <= _MAX_CLASS_PROBABILITY_DROP:
            flips.append(flip)
    return replace(recipe, flips=tuple(flips))
