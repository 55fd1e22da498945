"""Losses against mode dropping, which an adversarial loss alone barely penalizes.

Half of each fake batch reconstructs real images from an encoder's z, as in a VAE-GAN (Larsen et al., 2016). In
addition, z must be predictable from every fake, like InfoGAN's codes (Chen et al., 2016), so that the generator uses
all of its dimensions.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture

MAX_ENCODER_LEARNING_RATE = 1e-3
"""The encoder uses `g_lr` up to this value. It has no norm layers, so its variances overflow at higher rates."""

_MAX_INPUT_SIDE, _HIDDEN_DIM = 32, 256
_PIXEL_WEIGHT, _KL_WEIGHT, _LATENT_WEIGHT = 5.0, 0.015, 2.0  # The feature distance has weight 1.


class Latents(NamedTuple):
    z: Tensor
    """[N, z_dim]: from the encoder for the first half of the batch, and from the prior for the rest."""
    kl_divergence: Tensor
    """KL(encoder || prior), averaged over the first half."""


class Encoder(nn.Module):
    """Maps an image and its label to a Gaussian over z. It is fully connected, so it pools images to 32 px."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        *size, channels = architecture.shape
        self._pool_size = -(-max(size) // _MAX_INPUT_SIDE)
        self.pixels = nn.Linear(channels * math.prod(-(-side // self._pool_size) for side in size), _HIDDEN_DIM)
        self.embedding = nn.Embedding(architecture.classes, _HIDDEN_DIM)
        self.body = nn.Sequential(
            nn.SiLU(), nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM), nn.SiLU(), nn.Linear(_HIDDEN_DIM, 2 * architecture.z_dim)
        )

    def forward(self, real: Tensor, label: Tensor, noise: Tensor) -> Latents:
        encoded_count = len(real) // 2
        pixels = functional.avg_pool2d(real[:encoded_count], self._pool_size, ceil_mode=True).flatten(1)
        # On a uniform background, Adam moves all of a unit's weights in one direction, so the effect of a step grows
        # with the input size.
        pixels = pixels * min(1, _MAX_INPUT_SIDE**2 / pixels.shape[1])
        mean, log_variance = self.body(self.pixels(pixels) + self.embedding(label[:encoded_count])).chunk(2, dim=1)
        z = torch.cat([mean + noise[:encoded_count] * (log_variance / 2).exp(), noise[encoded_count:]])
        return Latents(z, (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean() / 2)


class LatentPredictor(nn.Module):
    """Predicts z from the discriminator's features of a fake image. Both networks minimize its error."""

    def __init__(self, feature_count: int, architecture: Architecture) -> None:
        super().__init__()
        self.linear = nn.Linear(feature_count, architecture.z_dim)
        self.embedding = nn.Embedding(architecture.classes, architecture.z_dim)
        nn.init.zeros_(self.embedding.weight)

    def forward(self, features: Tensor, label: Tensor, z: Tensor) -> Tensor:
        return _LATENT_WEIGHT * functional.mse_loss(self.linear(features) + self.embedding(label), z.detach())


def compute_reconstruction_loss(latents: Latents, real: Tensor, fake: Tensor) -> Tensor:
    encoded_count = len(real) // 2
    return (
        _PIXEL_WEIGHT * functional.l1_loss(fake[:encoded_count], real[:encoded_count])
        + _KL_WEIGHT * latents.kl_divergence
    )


def compute_feature_distance(real: Tensor, fake: Tensor) -> Tensor:
    """Return the L1 distance of the reconstructed half's features, relative to their mean magnitude.

    The magnitude changes during training.
    """
    target = real[: len(real) // 2].detach()
    return functional.l1_loss(fake[: len(target)], target) / target.abs().mean().clamp(min=1e-6)
