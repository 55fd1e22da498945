"""Trains each of the two classifiers on every training set, and tests it on real images."""

import numpy as np
import torch
from torch import Tensor

from cgan_eval.context import EvaluationContext
from cgan_eval.networks.cnn import Cnn
from cgan_eval.networks.cnn_training import Recipe, train_cnn
from cgan_eval.networks.probe import predict_with_probe
from cgan_eval.networks.recipe import choose_flips, get_pilot_steps, make_recipe
from cgan_eval.scores import NO_DIFFERENCE, REAL, REAL_OVERSAMPLED, TRAINING_SET_NAMES, ClassifierUtility
from cgan_eval.utility.comparison import Outcomes, compare_training_sets
from cgan_eval.utility.training_sets import TrainingSets

_USUAL_RUNS, _MAX_RUNS = 3, 6
_MAX_SMALL_DATASET_IMAGES = 2000
_LARGE_CHANGE = 0.05


def measure_cnn_utility(
    context: EvaluationContext, sets: TrainingSets, test_images: np.ndarray, test_labels: np.ndarray
) -> tuple[ClassifierUtility, Recipe, Cnn]:
    """Return the scores, the recipe of all runs, and the first CNN of the real images, oversampled if imbalanced."""
    class_names, device = context.sampler.classes, context.device
    pilot_seed, *run_seeds = np.random.SeedSequence(context.seed).generate_state(1 + _MAX_RUNS).tolist()
    recipe = make_recipe(context.sampler.metadata.shape, sets.real_count, context.steps)
    with context.progress.track("Testing whether flips preserve the classes", get_pilot_steps(recipe)) as advance:
        images, labels = sets.images[: sets.real_count], sets.labels[: sets.real_count]
        recipe = choose_flips(images, labels, len(class_names), recipe, seed=pilot_seed, device=device, on_step=advance)

    first_networks: dict[str, Cnn] = {}
    is_correct: dict[str, list[np.ndarray]] = {name: [] for name in sets.indices}
    for run_number, seed in enumerate(run_seeds, 1):
        for name, indices in sets.indices.items():
            description = f"Training the CNN, run {run_number}: {TRAINING_SET_NAMES[name]}"
            with context.progress.track(description, recipe.steps) as advance:
                network = train_cnn(
                    sets.images,
                    sets.labels,
                    len(class_names),
                    recipe,
                    indices=indices,
                    seed=seed,
                    device=device,
                    on_step=advance,
                )
            first_networks.setdefault(name, network)
            is_correct[name].append(network.predict_labels(test_images).numpy() == test_labels)
        outcomes = Outcomes(
            is_correct={name: np.stack(runs) for name, runs in is_correct.items()},
            labels=test_labels,
            seed=context.seed,
        )
        if _has_enough_runs(outcomes, run_number, sets.real_count):
            break
    real_network = first_networks.get(REAL_OVERSAMPLED, first_networks[REAL])
    return compare_training_sets(outcomes, sets, class_names, real_network.name), recipe, real_network


def _has_enough_runs(outcomes: Outcomes, run_count: int, real_image_count: int) -> bool:
    verdict, change = outcomes.decide_verdict()
    if verdict == NO_DIFFERENCE and abs(change.value) >= _LARGE_CHANGE:
        return False  # Contradictory labels make runs vary so much that three can hide even a large loss.
    if real_image_count <= _MAX_SMALL_DATASET_IMAGES or run_count >= _USUAL_RUNS:
        return run_count >= _USUAL_RUNS
    # Runs on a large dataset are long and vary little, so they are repeated only to confirm a measurable change.
    return verdict == NO_DIFFERENCE if run_count == 1 else verdict != NO_DIFFERENCE


def measure_probe_utility(
    context: EvaluationContext, sets: TrainingSets, features: Tensor, test_features: Tensor, test_labels: np.ndarray
) -> ClassifierUtility:
    """`features` are the pretrained network's features of `sets.images`."""
    assert context.pretrained is not None
    context.progress.log("Fitting the linear probes")
    class_names, device, is_correct = context.sampler.classes, context.device, {}
    for name, indices in sets.indices.items():
        labels = torch.from_numpy(sets.labels[indices]).to(device)
        predictions = predict_with_probe(
            features[indices].to(device), labels, len(class_names), test_features.to(device)
        )
        is_correct[name] = predictions.cpu().numpy()[None] == test_labels
    outcomes = Outcomes(is_correct=is_correct, labels=test_labels, seed=context.seed)
    return compare_training_sets(outcomes, sets, class_names, context.pretrained.name)
