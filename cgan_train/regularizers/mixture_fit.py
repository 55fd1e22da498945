"""Fits the linear code of an image, and each class's distribution of codes, in closed form before training."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cgan_train.networks.generators.conditioning.mixture import (
    CODE_DIM,
    COMPONENT_COUNT,
    COMPONENT_RANK,
    TEXTURE_DIM,
    UNUSED_THRESHOLD,
)

_STD_FLOOR = 0.03  # Without it, whitening would make the errors in nearly constant directions dominate the loss.
_MIN_CODE_VARIANCE = 1e-4
_TEXTURE_SEARCH_DIM = 96
_IMAGES_PER_COMPONENT, _MIN_IMAGES_PER_COMPONENT, _KMEANS_ITERATIONS = 12, 4, 20
_SHARED_FRACTION = 0.1


class PrincipalComponents(NamedTuple):
    """(x - mean) @ whitening has about unit variance, and `basis` maps that back."""

    mean: Tensor
    whitening: Tensor
    basis: Tensor


def fit_principal_components(rows: Tensor, component_count: int) -> PrincipalComponents:
    mean = rows.mean(dim=0)
    factors = _compute_factors(rows - mean, component_count)
    directions, stds = functional.normalize(factors), (factors.square().sum(dim=1) + _STD_FLOOR**2).sqrt()
    return PrincipalComponents(mean, (directions.T / stds).contiguous(), (directions * stds[:, None]).contiguous())


def fit_texture_projection(features: Tensor, labels: Tensor) -> Tensor:
    """Return a whitening projection [F, TEXTURE_DIM] for `features` [N, F], whose mean is zero.

    Up to half of its directions are those that best separate the classes, as in linear discriminant analysis. The
    others are the leading principal components.
    """
    whitening = fit_principal_components(features, _TEXTURE_SEARCH_DIM).whitening
    whitened = features @ whitening
    class_means = torch.stack([whitened[labels == label].mean(dim=0) for label in labels.unique()])
    discriminants = torch.linalg.svd(class_means, full_matrices=False).Vh[: min(len(class_means) - 1, TEXTURE_DIM // 2)]
    directions = torch.linalg.qr(torch.cat([discriminants, torch.eye(_TEXTURE_SEARCH_DIM)]).T).Q
    return whitening @ directions[:, :TEXTURE_DIM]


def fit_mixtures(codes: Tensor, labels: Tensor, class_count: int, distance_scale: Tensor) -> dict[str, Tensor]:
    """Return the buffers of `MixtureConditioner`. Clustering measures distances on `codes * distance_scale`.

    A component keeps most of its covariance in a few directions. The remainder is pooled over all classes, so that a
    rare class borrows variation from the others.
    """
    thresholds = torch.full((class_count, COMPONENT_COUNT), UNUSED_THRESHOLD)
    factors = torch.zeros(class_count, COMPONENT_COUNT, 1 + COMPONENT_RANK, CODE_DIM)
    shared_covariance = _MIN_CODE_VARIANCE * torch.eye(CODE_DIM)
    for label in labels.unique():
        class_codes = codes[labels == label]
        assignments = _cluster(class_codes * distance_scale)
        fractions = assignments.bincount() / len(assignments)
        lower_quantiles = torch.special.ndtri(fractions.cumsum(dim=0) - fractions)
        thresholds[label, : len(fractions)] = lower_quantiles.clamp(min=-UNUSED_THRESHOLD)
        for component in range(len(fractions)):
            members = class_codes[assignments == component]
            centered = members - members.mean(dim=0)
            own_factors = _compute_factors(centered, COMPONENT_RANK) * (1 - _SHARED_FRACTION) ** 0.5
            factors[label, component] = torch.cat([members.mean(dim=0, keepdim=True), own_factors])
            shared_covariance += (centered.T @ centered - len(members) * own_factors.T @ own_factors) / len(codes)
    return {
        "thresholds": thresholds,
        "factor_increments": factors.diff(dim=1, prepend=torch.zeros_like(factors[:, :1])).flatten(1, 2),
        "shared_factor": torch.linalg.cholesky(shared_covariance, upper=True),
    }


def _compute_factors(centered: Tensor, rank: int) -> Tensor:
    """Return F [rank, D], for which F.T @ F is the best approximation of the covariance of `centered` [N, D]."""
    _, singular_values, directions = torch.linalg.svd(centered, full_matrices=False)
    factors = (directions * singular_values[:, None])[:rank] / len(centered) ** 0.5
    return functional.pad(factors, (0, 0, 0, rank - len(factors)))


def _cluster(points: Tensor) -> Tensor:
    """Return consecutive k-means cluster indices. Small clusters are dissolved: their samples would be near copies."""
    cluster_count = min(max(len(points) // _IMAGES_PER_COMPONENT, 1), COMPONENT_COUNT)
    centers = points[torch.linspace(0, len(points) - 1, cluster_count).long()]
    for _ in range(_KMEANS_ITERATIONS):
        assignments = torch.cdist(points, centers).argmin(dim=1)
        clusters, sizes = assignments.unique(return_counts=True)
        kept_clusters = clusters[sizes >= min(_MIN_IMAGES_PER_COMPONENT, len(points))]
        centers = torch.stack([points[assignments == cluster].mean(dim=0) for cluster in kept_clusters])
        if len(kept_clusters) == len(clusters) and torch.cdist(points, centers).argmin(dim=1).equal(assignments):
            break
    return torch.cdist(points, centers).argmin(dim=1).unique(return_inverse=True)[1]
