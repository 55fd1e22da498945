"""The evaluator for paired models. A pair is a condition and its real image, which is called the target."""

import math

import numpy as np
import torch

from cgan_base.errors import InputError
from cgan_data.conditions import Condition, ImageCondition
from cgan_data.images.grid import prepend_condition_column
from cgan_data.images.transforms import to_pixels
from cgan_data.loading.dataset import Dataset
from cgan_data.loading.split import MIN_HELD_OUT_COUNT
from cgan_eval.context import EvaluationContext
from cgan_eval.metrics.fid import compute_fid
from cgan_eval.metrics.ms_ssim import compute_mean_ms_ssim
from cgan_eval.neighbors import find_neighbors
from cgan_eval.paired.condition_predictor import ConditionPredictor, get_predictor_class, get_step_count
from cgan_eval.scores import (
    COLLAPSED,
    COPIED,
    IGNORES_CONDITION,
    REAL,
    REAL_AND_SYNTHETIC,
    SYNTHETIC,
    TRAINING_SET_NAMES,
    Comparison,
    ConditionedScores,
    DistributionScore,
    Similarity,
    Utility,
)
from cgan_eval.splits import MIN_IMAGES

_MAX_TEST_IMAGES, _MAX_TEST_BYTES, _MAX_COMPARED_IMAGES = 2000, 2**27, 500
_FID_REFERENCES_PER_TEST_IMAGE = 5
_MIN_AGREEMENT_RATIO, _MIN_VARIETY_RATIO, _MIN_DISTANCE_RATIO = 0.5, 0.05, 1 / 3  # Relative to the real values.
_REPORT_ROW_COUNT, _REPORT_OUTPUT_COUNT = 10, 4


def evaluate_paired(context: EvaluationContext) -> tuple[ConditionedScores, np.ndarray]:
    """Return the scores, and an image grid [rows, columns, H, W, C] for the HTML report.

    A row of the grid shows one test pair: its condition unless that is a vector, its target, and synthetic images.
    """
    sampler, splits, rng = context.sampler, context.splits, np.random.default_rng(context.seed)
    condition = sampler.metadata.condition
    assert condition is not None

    def generate_images(conditions: np.ndarray, noise_stream: int) -> np.ndarray:
        return to_pixels(sampler.sample(inputs=conditions, seed=context.seed, start=noise_stream * 2**32))

    train_indices = rng.permutation(len(splits.train.labels))[: context.max_training_images]
    real_images, train_conditions = _read_valid_pairs(splits.train, train_indices, condition)
    max_test_images = min(_MAX_TEST_IMAGES, _MAX_TEST_BYTES // math.prod(sampler.metadata.shape))
    test_indices = rng.permutation(splits.test_indices)[:max_test_images]
    targets, test_conditions = _read_valid_pairs(splits.held_out, test_indices, condition)
    other_targets = np.roll(targets, 1, axis=0)
    synthetic_images, outputs = generate_images(train_conditions, 0), generate_images(test_conditions, 1)

    rng_state, step_count = torch.get_rng_state(), context.steps or get_step_count(len(real_images))

    def train_and_score(name: str, *image_sets: np.ndarray) -> tuple[ConditionPredictor, float]:
        torch.set_rng_state(rng_state)  # All predictors start from the same weights.
        images, conditions = np.concatenate(image_sets), np.concatenate([train_conditions] * len(image_sets))
        with context.progress.track(f"Training the CNN: {TRAINING_SET_NAMES[name]}", step_count) as advance:
            network = get_predictor_class(condition)(condition, images, conditions, step_count, context.device, advance)
        return network, network.compute_score(targets, test_conditions)

    predictor, real_score = train_and_score(REAL, real_images)
    _, synthetic_score = train_and_score(SYNTHETIC, synthetic_images)
    utility = Utility(
        ratio=synthetic_score / real_score if real_score > 0 else None,
        synthetic=synthetic_score,
        real=real_score,
        real_and_synthetic=train_and_score(REAL_AND_SYNTHETIC, real_images, synthetic_images)[1],
        training_images=len(real_images),
        test_images=len(targets),
    )
    context.progress.log("Comparing the synthetic and the real images")
    agreement = predictor.compute_score(outputs, test_conditions)
    chance_agreement = max(0.0, predictor.compute_score(other_targets, test_conditions))
    real_margin = utility.real - chance_agreement
    variety = _compute_rms_distance(outputs, generate_images(test_conditions, 2))
    real_variety = _compute_rms_distance(targets, other_targets)
    distance, real_distance = (
        float(find_neighbors(images[:_MAX_COMPARED_IMAGES], splits.train.images)[0].median())
        for images in (synthetic_images, targets)
    )
    # An input image may almost determine its target. Equal outputs for one input, and outputs that are close to a
    # training target, are then correct, so collapse is tested across inputs and copying is not tested.
    is_translation = isinstance(condition, ImageCondition)
    tested_variety = _compute_rms_distance(outputs, np.roll(outputs, 1, axis=0)) if is_translation else variety
    has_problem = {
        IGNORES_CONDITION: real_margin > 0 and agreement - chance_agreement < _MIN_AGREEMENT_RATIO * real_margin,
        COLLAPSED: tested_variety < _MIN_VARIETY_RATIO * real_variety,
        COPIED: not is_translation and distance < _MIN_DISTANCE_RATIO * real_distance,
    }
    problems = [problem for problem, is_present in has_problem.items() if is_present]
    unjudged = {}
    if splits.unseen_counts.sum() < MIN_HELD_OUT_COUNT:
        unjudged[IGNORES_CONDITION] = f"too few held-out pairs ({len(targets)}; {MIN_HELD_OUT_COUNT} are needed)"
    elif real_margin <= 0:
        unjudged[IGNORES_CONDITION] = "the CNN does not recover the condition from real images better than chance"

    network_name = context.pretrained.name if context.pretrained else f"a {predictor.name}"
    extract_features = (context.pretrained or predictor).extract_features
    references = extract_features(real_images[: _FID_REFERENCES_PER_TEST_IMAGE * len(targets)])
    scores = ConditionedScores(
        **context.get_base_fields(),
        condition=condition.name,
        judge=predictor.name,
        measure=predictor.metric_name,
        utility=utility,
        agreement=Comparison(synthetic=agreement, real=utility.real),
        to_target=_compute_similarity(outputs, targets),
        to_other_targets=_compute_similarity(outputs, other_targets),
        detail=Comparison(synthetic=_compute_mean_gradient(outputs), real=_compute_mean_gradient(targets)),
        variety=Comparison(synthetic=variety, real=real_variety),
        distance_to_training=Comparison(synthetic=distance, real=real_distance),
        fid=DistributionScore(
            value=compute_fid(extract_features(outputs), references),
            real=compute_fid(extract_features(targets), references),
            network=network_name,
            synthetic_images=len(outputs),
            real_images=len(references),
            note=f"{len(outputs):,} images of held-out conditions against {len(references):,} training images",
        ),
        problems=problems,
        unjudged=unjudged,
        passed=not problems and not unjudged,
    )
    report_conditions = test_conditions[:_REPORT_ROW_COUNT]
    output_columns = [generate_images(report_conditions, 1 + index) for index in range(_REPORT_OUTPUT_COUNT)]
    grid = np.stack([targets[:_REPORT_ROW_COUNT], *output_columns], axis=1)
    return scores, prepend_condition_column(condition, report_conditions, grid)


def _read_valid_pairs(dataset: Dataset, indices: np.ndarray, condition: Condition) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and conditions at `indices`, except those whose condition the model would reject."""
    is_valid = np.array([not condition.find_invalid_values(dataset.conditions[index]).any() for index in indices], bool)
    if is_valid.sum() < MIN_IMAGES:
        raise InputError(
            f"Scoring needs at least {MIN_IMAGES} training pairs and {MIN_IMAGES} held-out pairs whose "
            f"{condition.noun} are in the range that the model accepts."
        )
    return dataset.images[indices[is_valid]], dataset.conditions[indices[is_valid]]


def _compute_rms_distance(first: np.ndarray, second: np.ndarray) -> float:
    return math.sqrt(np.square(first.astype(np.float32) - second).mean())


def _compute_similarity(images: np.ndarray, targets: np.ndarray) -> Similarity:
    return Similarity(
        l1=float(np.abs(images.astype(np.int16) - targets).mean()),
        psnr=20 * math.log10(255 / max(_compute_rms_distance(images, targets), 1e-3)),
        ms_ssim=compute_mean_ms_ssim(images[:_MAX_COMPARED_IMAGES], targets[:_MAX_COMPARED_IMAGES]),
    )


def _compute_mean_gradient(images: np.ndarray) -> float:
    """Return the mean absolute difference between vertically and horizontally adjacent pixels."""
    return float(np.mean([np.abs(np.diff(images.astype(np.int16), axis=axis)).mean() for axis in (1, 2)]))
