"""The fixed encoder of the `photo` generator, and the losses that tie each generated image to its code.

Half of each fake batch reconstructs real images from their codes, and every fake must encode to the code that it was
generated from. The synthetic images therefore inherit each class's distribution of colors, layouts and textures.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_data.loading.dataset import Dataset
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.mixture import LAYOUT_DIM, TEXTURE_DIM
from cgan_train.networks.generators.photo import get_thumbnail_geometry
from cgan_train.networks.pretrained_resnet import STAGE_CHANNELS, PretrainedResNet
from cgan_train.regularizers.mixture_fit import fit_mixtures, fit_principal_components, fit_texture_projection

# The adversarial loss has weight 1.
_PIXEL_WEIGHT, _FEATURE_WEIGHT, _LAYOUT_WEIGHT, _TEXTURE_WEIGHT, _RANGE_WEIGHT = 4.0, 2.4, 0.8, 1.6, 4.0
_FIT_IMAGE_COUNT, _MIN_FIT_IMAGES_PER_CLASS, _FIT_BATCH_SIZE = 2048, 24, 32
_STD_FLOOR_FRACTION, _TEXTURE_DISTANCE_SCALE = 0.1, 0.7


class CodeEncoder(nn.Module):
    """Holds the fitted statistics. The pretrained network is not a submodule, so checkpoints do not store it."""

    is_fitted: Tensor
    feature_mean: Tensor
    feature_scale: Tensor
    thumbnail_mean: Tensor
    thumbnail_whitening: Tensor
    thumbnail_basis: Tensor
    texture_projection: Tensor

    def __init__(self, architecture: Architecture, network: PretrainedResNet) -> None:
        super().__init__()
        self._run_network, self._class_count = network.__call__, architecture.classes
        self._thumbnail_geometry = height, width, _ = get_thumbnail_geometry(architecture)
        thumbnail_dim, feature_dim = architecture.shape[2] * height * width, sum(STAGE_CHANNELS)
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("feature_mean", torch.zeros(feature_dim))
        self.register_buffer("feature_scale", torch.ones(feature_dim))
        self.register_buffer("thumbnail_mean", torch.zeros(thumbnail_dim))
        self.register_buffer("thumbnail_whitening", torch.zeros(thumbnail_dim, LAYOUT_DIM))
        self.register_buffer("thumbnail_basis", torch.zeros(LAYOUT_DIM, thumbnail_dim))
        self.register_buffer("texture_projection", torch.zeros(feature_dim, TEXTURE_DIM))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the pretrained network's float32 feature maps, standardized per channel as on the real images."""
        shifts = (-self.feature_mean * self.feature_scale)[:, None, None].split(list(STAGE_CHANNELS))
        scales = self.feature_scale[:, None, None].split(list(STAGE_CHANNELS))
        return [
            torch.addcmul(shift, feature_map.float(), scale)
            for shift, feature_map, scale in zip(shifts, self._run_network(images), scales, strict=True)
        ]

    def forward(self, images: Tensor, *feature_maps: Tensor) -> Tensor:
        """Return the codes [N, CODE_DIM]."""
        return self._project(self._make_thumbnails(images), _pool_features(feature_maps))

    def mix_codes(self, real: Sequence[Tensor], sampled_codes: Tensor) -> Tensor:
        """Return the codes of the first half of `real`, followed by the second half of `sampled_codes`."""
        half = len(sampled_codes) // 2
        return torch.cat([self(*(x[:half] for x in real)), sampled_codes[half:]])

    def compute_loss(self, real: Sequence[Tensor], fake: Sequence[Tensor], codes: Tensor) -> Tensor:
        """`real` and `fake` are the images followed by their feature maps. `fake` was generated from `codes`."""
        half = len(codes) // 2
        pixel_distance, *feature_distances = (
            functional.l1_loss(generated[:half], target[:half]) for target, generated in zip(real, fake, strict=True)
        )
        layout_errors, texture_errors = (self(*fake) - codes).square().split([LAYOUT_DIM, TEXTURE_DIM], dim=1)
        return (
            _PIXEL_WEIGHT * pixel_distance
            + _FEATURE_WEIGHT * torch.stack(feature_distances).mean()
            + _LAYOUT_WEIGHT * (layout_errors * self._get_relative_stds()).mean()
            + _TEXTURE_WEIGHT * texture_errors.mean()
            + _RANGE_WEIGHT * (fake[0].abs() - 1).relu().mean()
        )

    @torch.no_grad()
    def fit(self, dataset: Dataset, includes_flips: bool) -> dict[str, Tensor]:
        """Return the generator's fitted buffers. A fine-tuned encoder keeps its code, which its generator can read."""
        device, indices = self.is_fitted.device, _select_fit_indices(dataset)
        thumbnail_batches, mean_batches, square_batches, label_batches = [], [], [], []
        for batch in np.split(indices, range(_FIT_BATCH_SIZE, len(indices), _FIT_BATCH_SIZE)):
            real = torch.from_numpy(dataset.images[batch]).to(device).permute(0, 3, 1, 2) / 127.5 - 1
            for images in (real, real.flip(3))[: 1 + includes_flips]:
                feature_maps = self._run_network(images)
                thumbnail_batches.append(self._make_thumbnails(images))
                mean_batches.append(_pool_features(feature_maps))
                square_batches.append(_pool_features([feature_map.square() for feature_map in feature_maps]))
                label_batches.append(torch.from_numpy(dataset.labels[batch]))
        thumbnails, means, squares, labels = (
            torch.cat(batches).cpu() for batches in (thumbnail_batches, mean_batches, square_batches, label_batches)
        )
        self.cpu()
        if not self.is_fitted:
            self._fit_code(thumbnails, means, squares, labels)
        codes = self._project(thumbnails, (means - self.feature_mean) * self.feature_scale)
        distance_scale = functional.pad(self._get_relative_stds(), (0, TEXTURE_DIM), value=_TEXTURE_DISTANCE_SCALE)
        mixtures = fit_mixtures(codes, labels, self._class_count, distance_scale)
        buffers = {"thumbnail_mean": self.thumbnail_mean, "thumbnail_basis": self.thumbnail_basis}
        self.to(device)
        return buffers | {f"condition.{name}": buffer for name, buffer in mixtures.items()}

    def _fit_code(self, thumbnails: Tensor, means: Tensor, squares: Tensor, labels: Tensor) -> None:
        """`means` and `squares` [N, F] are each image's spatial means of its features and of their squares."""
        self.feature_mean = means.mean(dim=0)
        stds = (squares.mean(dim=0) - self.feature_mean.square()).clamp(min=0).sqrt()
        floors = [_STD_FLOOR_FRACTION * stage.mean().expand_as(stage) for stage in stds.split(list(STAGE_CHANNELS))]
        self.feature_scale = 1 / (stds + torch.cat(floors)).clamp(min=1e-3)
        self.texture_projection = fit_texture_projection((means - self.feature_mean) * self.feature_scale, labels)
        self.thumbnail_mean, self.thumbnail_whitening, self.thumbnail_basis = fit_principal_components(
            thumbnails, LAYOUT_DIM
        )
        self.is_fitted.fill_(True)

    def _project(self, thumbnails: Tensor, pooled_features: Tensor) -> Tensor:
        layout = (thumbnails - self.thumbnail_mean) @ self.thumbnail_whitening
        return torch.cat([layout, pooled_features @ self.texture_projection], dim=1)

    def _make_thumbnails(self, images: Tensor) -> Tensor:
        height, width, factor = self._thumbnail_geometry
        padding = (0, width * factor - images.shape[3], 0, height * factor - images.shape[2])
        return functional.avg_pool2d(functional.pad(images, padding, mode="replicate"), factor).flatten(1)

    def _get_relative_stds(self) -> Tensor:
        stds = self.thumbnail_basis.norm(dim=1)
        return stds / stds.mean().clamp(min=1e-6)


def _pool_features(feature_maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([feature_map.mean(dim=(2, 3)) for feature_map in feature_maps], dim=1)


def _select_fit_indices(dataset: Dataset) -> np.ndarray:
    """Return evenly spaced images of every class, so that the time of the fit does not grow with the dataset."""
    limit = max(_FIT_IMAGE_COUNT // len(dataset.counts), _MIN_FIT_IMAGES_PER_CLASS)
    class_indices = np.split(np.argsort(dataset.labels, kind="stable"), np.cumsum(dataset.counts)[:-1])
    positions = (np.linspace(0, count - 1, min(count, limit)).astype(np.int64) for count in dataset.counts)
    return np.concatenate([indices[chosen] for indices, chosen in zip(class_indices, positions, strict=True)])
