"""The metrics of all synthetic images together: FID, KID, the Inception Score and the Parzen log-likelihood."""

import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from cgan_eval.metrics.fid import compute_fid
from cgan_eval.metrics.inception_score import compute_inception_score
from cgan_eval.metrics.kid import compute_kid
from cgan_eval.metrics.parzen import compute_parzen_score
from cgan_eval.metrics.pixels import MAX_COMPARISON_SIDE, to_pixel_vectors
from cgan_eval.networks.cnn import Cnn
from cgan_eval.scores import DistributionScore

MAX_METRIC_IMAGES = 10_000


@dataclass(frozen=True)
class ImageSample:
    """Random images of one set, and the features of random images of that set, which may be fewer."""

    images: np.ndarray
    features: Tensor


def compute_distribution_scores(
    *,
    synthetic: ImageSample,
    train: ImageSample,
    test: ImageSample,
    test_logits: Tensor,
    class_fids: dict[int, float],
    class_fid_counts: np.ndarray,
    classifier: Cnn,
    network_name: str,
) -> dict[str, DistributionScore]:
    """Return `Scores.scores`. `class_fids` and the image counts behind them are indexed by label."""
    synthetic_features, train_features, test_features = (
        s.features[:MAX_METRIC_IMAGES] for s in (synthetic, train, test)
    )
    make_score = partial(DistributionScore, network=network_name)
    fid, kid = (
        make_score(
            value=compute_distance(synthetic_features, train_features),
            real=compute_distance(test_features, train_features),
            synthetic_images=len(synthetic_features),
            real_images=len(train_features),
            note=f"against training images; in brackets: {len(test_features):,} held-out images",
        )
        for compute_distance in (compute_fid, compute_kid)
    )
    class_fid_count = int(class_fid_counts[list(class_fids)].sum())
    return {
        "fid": fid,
        "intra_class_fid": make_score(
            value=statistics.fmean(class_fids.values()) if class_fids else None,
            real=None,
            synthetic_images=class_fid_count,
            real_images=class_fid_count,
            note=f"the mean over {len(class_fids):,} classes",
        ),
        "kid": kid,
        "inception_score": DistributionScore(
            value=compute_inception_score(classifier.predict(synthetic.images)[1]),
            real=compute_inception_score(test_logits[: len(test.images)]),
            network=classifier.name,
            synthetic_images=len(synthetic.images),
            real_images=len(test.images),
            note="from the CNN's predictions; in brackets: held-out images",
        ),
        "parzen": _score_with_parzen(synthetic.images, train.images, test.images),
    }


def _score_with_parzen(synthetic: np.ndarray, train: np.ndarray, test: np.ndarray) -> DistributionScore:
    test_points = to_pixel_vectors(test)
    log_likelihood, standard_error, bandwidth = compute_parzen_score(test_points, to_pixel_vectors(synthetic))
    is_downsampled = max(train.shape[1:3]) > MAX_COMPARISON_SIDE
    return DistributionScore(
        value=log_likelihood,
        real=compute_parzen_score(test_points, to_pixel_vectors(train))[0],
        network="pixels in [0, 1]" + (f", scaled to at most {MAX_COMPARISON_SIDE} px" if is_downsampled else ""),
        synthetic_images=len(synthetic),
        real_images=len(test),
        note=f"on pixels, standard error {standard_error:.1f}, bandwidth {bandwidth:.2f}; "
        "in brackets: training images instead of synthetic",
    )
