"""A cheap estimate of how much a classifier can learn from the generator. It never sees held-out images."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_data.loading.dataset import Dataset
from cgan_train.storage.checkpoint import Checkpoint

_IMAGE_COUNT, _MAX_CLASSES, _BATCH_SIZE = 500, 50, 20
_MAX_SIDE, _CHANNELS, _RIDGE = 64, (32, 96), 0.03


@torch.no_grad()
def compute_quality(checkpoint: Checkpoint, dataset: Dataset, device: torch.device) -> float | None:
    """Return the accuracy on real training images of a ridge classifier that is fitted to generated images.

    Its features come from fixed random convolutions, which the generator cannot have adapted to. Every call uses the
    same noise and images. The result is None with fewer than two classes.
    """
    class_count = len(dataset.classes)
    if class_count < 2:
        return None
    scored_labels = range(0, class_count, -(-class_count // _MAX_CLASSES))
    class_indices = [np.flatnonzero(dataset.labels == label) for label in scored_labels]
    indices = np.concatenate([item[:: -(-len(item) * len(class_indices) // _IMAGE_COUNT)] for item in class_indices])
    labels, rng = torch.from_numpy(dataset.labels[indices]).to(device), torch.Generator().manual_seed(0)
    kernels = [
        torch.randn(out_channels, in_channels, 3, 3, generator=rng).to(device)
        for in_channels, out_channels in zip((dataset.shape[2], *_CHANNELS), _CHANNELS, strict=False)
    ]
    generator: nn.Module = copy.deepcopy(checkpoint.generator).to(device)
    real_batches, synthetic_batches = [], []
    for start in range(0, len(indices), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        real = torch.from_numpy(dataset.images[indices[rows]]).to(device).permute(0, 3, 1, 2) / 127.5 - 1
        z = torch.randn(len(real), checkpoint.architecture.z_dim, generator=rng).to(device)
        real_batches.append(_extract_features(real, kernels))
        synthetic_batches.append(_extract_features(generator(z, labels[rows]), kernels))
    present_labels, targets = labels.unique(return_inverse=True)
    predictions = _predict_with_ridge(torch.cat(synthetic_batches), targets, torch.cat(real_batches))
    return float((present_labels[predictions] == labels).double().mean())


def _extract_features(images: Tensor, kernels: list[Tensor]) -> Tensor:
    x, features = functional.avg_pool2d(images, -(-max(images.shape[2:]) // _MAX_SIDE), ceil_mode=True), []
    for kernel in kernels:
        x = functional.conv2d(x, kernel, stride=2, padding=1).relu()
        features.append(functional.adaptive_avg_pool2d(x, 2).flatten(1))
        x = x - x.mean(dim=1, keepdim=True)
    return torch.cat(features, dim=1).double()


def _predict_with_ridge(features: Tensor, targets: Tensor, test_features: Tensor) -> Tensor:
    mean, std = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    features, test_features = (features - mean) / std, (test_features - mean) / std
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE * features.shape[1])
    weights = features.T @ torch.linalg.solve(gram, functional.one_hot(targets).double())
    return (test_features @ weights).argmax(dim=1)
