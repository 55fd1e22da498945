"""Compares each metric with an independent implementation."""

import numpy as np
import prdc
import pytest
import pytorch_msssim
import torch
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import KernelDensity, NearestNeighbors
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore
from torchmetrics.image.kid import KernelInceptionDistance

from cgan_eval.metrics.confusion import compute_confusion_matrix, compute_wilson_lower_bound
from cgan_eval.metrics.fid import compute_fid
from cgan_eval.metrics.inception_score import compute_inception_score
from cgan_eval.metrics.kid import compute_kid
from cgan_eval.metrics.ms_ssim import compute_ms_ssim
from cgan_eval.metrics.nearest import find_k_nearest
from cgan_eval.metrics.parzen import compute_log_likelihoods, compute_parzen_score
from cgan_eval.metrics.precision_recall import compute_precision_recall

pytestmark = pytest.mark.filterwarnings("ignore:Metric `")


class IdentityFeatures(torch.nn.Identity):
    num_features = 16


def make_feature_sets(count):
    """Return samples of two Gaussians that differ in mean and covariance."""
    first = torch.randn(count, 16)
    second = torch.randn(count, 16) @ (torch.eye(16) + torch.randn(16, 16) / 8) + 0.3
    return first.double(), second.double()


@pytest.mark.parametrize("count", [10, 400])
def test_fid_and_kid_match_torchmetrics(count):
    real, synthetic = make_feature_sets(count)
    reference_fid = FrechetInceptionDistance(IdentityFeatures())
    reference_kid = KernelInceptionDistance(IdentityFeatures(), subsets=2, subset_size=count)
    for metric in (reference_fid, reference_kid):
        metric.update(real, real=True)
        metric.update(synthetic, real=False)
    assert compute_fid(real, synthetic) == pytest.approx(reference_fid.compute().item(), rel=1e-5)
    assert compute_kid(real, synthetic) == pytest.approx(reference_kid.compute()[0].item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:std")
def test_inception_score_matches_torchmetrics():
    logits, reference = 3 * torch.randn(300, 16), InceptionScore(IdentityFeatures(), splits=1)
    reference.update(logits)
    assert compute_inception_score(logits) == pytest.approx(reference.compute()[0].item(), rel=1e-5)


def test_precision_and_recall_match_prdc():
    real, synthetic = make_feature_sets(300)
    expected = prdc.compute_prdc(real.numpy(), synthetic.numpy(), 3)
    assert compute_precision_recall(real, synthetic) == pytest.approx((expected["precision"], expected["recall"]))
    assert 0 < expected["precision"] < expected["recall"] < 1


def test_nearest_neighbors_match_scikit_learn():
    queries, references = make_feature_sets(1200)
    expected_distances, expected_indices = NearestNeighbors(n_neighbors=3).fit(references).kneighbors(queries)
    distances, indices = find_k_nearest(queries, references, 3)
    assert np.allclose(distances, expected_distances)
    assert (indices.numpy() == expected_indices).all()


def test_parzen_log_likelihood_matches_scikit_learn():
    points, samples = make_feature_sets(600)
    density = KernelDensity(bandwidth=0.8, leaf_size=len(samples)).fit(samples)
    log_likelihoods = compute_log_likelihoods(points, samples, [0.1, 0.8])[1]
    assert np.allclose(log_likelihoods, density.score_samples(points), atol=1e-4)
    mean, _, bandwidth = compute_parzen_score(points / 10, samples / 10)
    assert 0.05 < bandwidth < 0.13
    expected = density.set_params(bandwidth=bandwidth).fit(samples / 10).score_samples(points[60:] / 10).mean()
    assert mean == pytest.approx(expected, abs=1e-4)


def test_confusion_matrix_matches_scikit_learn():
    labels, predictions = torch.randint(5, (2, 200))
    assert (compute_confusion_matrix(labels, predictions, 5).numpy() == confusion_matrix(labels, predictions)).all()


def test_wilson_lower_bound_matches_scipy():
    expected = binomtest(17, 20).proportion_ci(method="wilson").low
    assert compute_wilson_lower_bound(17, 20) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("side", "channels"), [(16, 1), (192, 3)])
def test_ms_ssim_matches_pytorch_msssim(side, channels):
    first = torch.nn.functional.interpolate(torch.rand(4, channels, 8, 8), side, mode="bilinear")
    second = (0.8 * first + 0.1 * torch.randn_like(first)).clamp(0, 1)
    reference = pytorch_msssim.ms_ssim if side > 160 else pytorch_msssim.ssim  # Only one scale fits in 16 px.
    expected = reference(first, second, 1, size_average=False)
    torch.testing.assert_close(compute_ms_ssim(first, second), expected, atol=1e-3, rtol=0)
