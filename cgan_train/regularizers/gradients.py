"""Penalties on the gradient of a discriminator's score with respect to the image."""

from collections.abc import Callable

import torch
from torch import Tensor

ScoreFunction = Callable[[Tensor], Tensor]


def _compute_input_gradients(compute_score: ScoreFunction, images: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(compute_score(images).sum(), images, create_graph=True)[0].flatten(1)


def compute_gradient_penalty(compute_score: ScoreFunction, real: Tensor, fake: Tensor) -> Tensor:
    """E[(|grad D(x)| - 1)^2] at random points between real and fake images (Gulrajani et al., 2017)."""
    interpolates = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device=real.device))
    return (_compute_input_gradients(compute_score, interpolates).norm(dim=1) - 1).square().mean()


def compute_r1_penalty(compute_score: ScoreFunction, real: Tensor) -> Tensor:
    """E[|grad D(real)|^2] / 2 (Mescheder, Geiger and Nowozin, 2018)."""
    return _compute_input_gradients(compute_score, real).square().sum(dim=1).mean() / 2
