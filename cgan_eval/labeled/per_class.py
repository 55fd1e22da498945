"""The metrics of one class, and its tests for wrong labels, noise, collapse and copying."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cgan_data.loading.split import MIN_HELD_OUT_COUNT
from cgan_eval.metrics.confusion import compute_wilson_lower_bound
from cgan_eval.metrics.explained_variance import compute_explained_variance, compute_principal_components
from cgan_eval.metrics.fid import compute_fid
from cgan_eval.metrics.ms_ssim import compute_mean_ms_ssim
from cgan_eval.metrics.pixels import to_pixel_vectors
from cgan_eval.metrics.precision_recall import compute_precision_recall
from cgan_eval.neighbors import compute_distinct_spacing, find_neighbors
from cgan_eval.scores import COLLAPSED, COPIED, NOISE, WRONG_LABELS, ClassScores, Comparison

_MIN_IMAGES_TO_JUDGE = MIN_HELD_OUT_COUNT
_MIN_ACCURACY_RATIO = 2 / 3  # Applies to the margins over chance; the real one is a lower confidence bound.
_MIN_EXPLAINED_VARIANCE_RATIO, _MAX_COMPONENT_IMAGES = 1 / 5, 100
_MIN_SPACING_RATIO = 1 / 3
_COPY_QUANTILE, _COPY_QUANTILE_RATIO, _COPY_MEDIAN_RATIO, _MAX_EXCESS_COPIES = 0.05, 1 / 2, 1 / 4, 0.05
_MAX_TEST_DISTANCES = 1000
_MS_SSIM_PAIR_COUNT, _PAIRING_BLOCK_SIZE = 100, 20
_REPORT_IMAGE_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class ClassReportData:
    """The images and distances that the HTML report shows for one class."""

    real: np.ndarray
    synthetic: np.ndarray
    nearest_pairs: np.ndarray
    """The synthetic images that are nearest to a training image, each followed by that training image."""
    distances: np.ndarray
    """Each synthetic image's distance to the nearest training image."""
    real_distances: np.ndarray


def evaluate_class(
    label: int,
    class_names: Sequence[str],
    *,
    synthetic: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    prediction_counts: Tensor,
    real_prediction_counts: Tensor,
    unseen_count: int,
    mean_image: np.ndarray,
    real_features: Tensor,
    synthetic_features: Tensor,
) -> tuple[ClassScores, ClassReportData]:
    """Score the `synthetic` images of the class `label` against its real `train` and `test` images.

    The prediction counts are the class's rows of the two confusion matrices. `unseen_count` also counts held-out
    near-duplicates of training images, so that a class with exactly `_MIN_IMAGES_TO_JUDGE` held-out images is still
    judged if one is excluded. `mean_image` is the mean of the training images of all classes. The features
    are those of equally many training and synthetic images of the class.
    """
    real = train[torch.randperm(len(train))[: len(synthetic)].numpy()]
    problems, unjudged = [], {}

    correct_count, test_count = int(real_prediction_counts[label]), int(real_prediction_counts.sum())
    accuracy, chance_accuracy = float(prediction_counts[label] / len(synthetic)), 1 / len(class_names)
    if unseen_count < _MIN_IMAGES_TO_JUDGE or not test_count:
        unjudged[WRONG_LABELS] = f"too few held-out real images ({test_count}; {_MIN_IMAGES_TO_JUDGE} are needed)"
    elif len(class_names) > 1:
        real_margin = compute_wilson_lower_bound(correct_count, test_count) - chance_accuracy
        if real_margin <= 0:
            unjudged[WRONG_LABELS] = "the classifier does not recognise real images of this class better than chance"
        elif accuracy - chance_accuracy < _MIN_ACCURACY_RATIO * real_margin:
            problems.append(WRONG_LABELS)
    error_counts = prediction_counts.index_fill(0, torch.tensor(label), 0)

    distances, nearest_indices = (values.flatten() for values in find_neighbors(synthetic, train))
    real_distances = torch.empty(0)
    explained_variance = spacing = near_copies = Comparison()
    precision = recall = fid = None
    if len(train) < _MIN_IMAGES_TO_JUDGE:
        reason = f"too few real training images ({len(train)}; {_MIN_IMAGES_TO_JUDGE} are needed)"
        unjudged |= dict.fromkeys([NOISE, COLLAPSED, COPIED], reason)
    else:
        explained_variance = _measure_explained_variance(synthetic, real)
        if _is_noise(explained_variance) and distances.median() > find_neighbors(mean_image[None], train)[0].item():
            problems.append(NOISE)

        subset, real_spacings = synthetic[: len(real)], compute_distinct_spacing(real)
        synthetic_spacing = float(find_neighbors(subset, subset, 2)[0][:, 1].median())
        spacing = Comparison(synthetic=synthetic_spacing, real=float(real_spacings.median()))
        if synthetic_spacing < _MIN_SPACING_RATIO * real_spacings.median():
            problems.append(COLLAPSED)

        # With few test images, the training images' distances to each other estimate those of new images.
        real_distances = real_spacings
        if len(test) >= _MIN_IMAGES_TO_JUDGE:
            real_distances = find_neighbors(test[:_MAX_TEST_DISTANCES], train)[0][:, 0]
        # The median bounds the radius when undetected near-duplicates lower the quantile.
        radius = torch.maximum(
            _COPY_QUANTILE_RATIO * real_distances.quantile(_COPY_QUANTILE), _COPY_MEDIAN_RATIO * real_distances.median()
        )
        synthetic_rate, real_rate = (float((values < radius).float().mean()) for values in (distances, real_distances))
        near_copies = Comparison(synthetic=synthetic_rate, real=real_rate)
        if synthetic_rate > real_rate + _MAX_EXCESS_COPIES:
            problems.append(COPIED)

    if len(real_features) >= _MIN_IMAGES_TO_JUDGE:
        precision, recall = compute_precision_recall(real_features, synthetic_features)
        fid = compute_fid(real_features, synthetic_features)

    scores = ClassScores(
        name=class_names[label],
        synthetic_images=len(synthetic),
        training_images=len(train),
        held_out_images=test_count,
        label_accuracy=Comparison(synthetic=accuracy, real=correct_count / test_count if test_count else None),
        mistaken_for=class_names[int(error_counts.argmax())] if error_counts.any() else None,
        ms_ssim=Comparison(synthetic=_compute_pairwise_ms_ssim(synthetic), real=_compute_pairwise_ms_ssim(real)),
        explained_variance=explained_variance,
        spacing=spacing,
        distance_to_training=Comparison(synthetic=_compute_median(distances), real=_compute_median(real_distances)),
        near_copies=near_copies,
        precision=precision,
        recall=recall,
        fid=fid,
        problems=problems,
        unjudged=unjudged,
    )
    indices = distances.argsort()[: _REPORT_IMAGE_COUNT // 2].numpy()
    nearest_pairs = np.stack([synthetic[indices], train[nearest_indices.numpy()[indices]]], axis=1)
    return scores, ClassReportData(
        real=real[:_REPORT_IMAGE_COUNT].copy(),
        synthetic=synthetic[:_REPORT_IMAGE_COUNT].copy(),
        nearest_pairs=nearest_pairs.reshape(-1, *synthetic.shape[1:]),
        distances=distances.numpy(),
        real_distances=real_distances.numpy(),
    )


def _measure_explained_variance(synthetic: np.ndarray, real: np.ndarray) -> Comparison:
    """Fit principal components to at most half of the `real` images, and compute the real value from the rest."""
    real_points, fit_count = to_pixel_vectors(real), min(len(real) // 2, _MAX_COMPONENT_IMAGES)
    components = compute_principal_components(real_points[:fit_count])
    return Comparison(
        synthetic=compute_explained_variance(to_pixel_vectors(synthetic), components),
        real=compute_explained_variance(real_points[fit_count:], components),
    )


def _is_noise(explained_variance: Comparison) -> bool:
    """An untrained generator's images vary in directions that are unrelated to those in which real images vary."""
    synthetic, real = explained_variance.synthetic, explained_variance.real
    return synthetic is not None and real is not None and synthetic < _MIN_EXPLAINED_VARIANCE_RATIO * real


def _compute_pairwise_ms_ssim(images: np.ndarray) -> float | None:
    """Return the mean MS-SSIM of random pairs, the diversity metric of the AC-GAN paper, or None without a pair.

    `images` are in random order. The first half of each block of them is paired with the second half.
    """
    image_count = 2 * min(len(images) // 2, _MS_SSIM_PAIR_COUNT)
    if not image_count:
        return None
    blocks = np.split(images[:image_count], range(_PAIRING_BLOCK_SIZE, image_count, _PAIRING_BLOCK_SIZE))
    first, second = np.concatenate([np.split(block, 2) for block in blocks], axis=1)
    return compute_mean_ms_ssim(first, second)


def _compute_median(values: Tensor) -> float | None:
    return float(values.median()) if len(values) else None
