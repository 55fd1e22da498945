"""Trains the CNN with random shifts and flips. No step synchronizes a GPU with the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cgan_eval.networks.cnn import Cnn
from cgan_eval.networks.muon import Muon
from cgan_train.engine.malloc import disable_malloc_trim
from cgan_train.torch_state import isolate_torch_state

FLIP_AXES = {"horizontal": 2, "vertical": 1}

_CONV_LEARNING_RATE, _OTHER_LEARNING_RATE, _LABEL_SMOOTHING = 0.1, 0.02, 0.1
_SOFTMAX_TEMPERATURE = 2 / 3  # Compensates for label smoothing, which makes the probabilities underconfident.
_REFERENCE_STEPS = 300  # Longer runs divide the learning rates by the square root of their relative length.
_MAX_SHIFT_FRACTION = 1 / 16
CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything but the data and the seed that determines a training run."""

    width: int
    steps: int
    batch_size: int
    flips: tuple[str, ...] = ()
    """Keys of `FLIP_AXES`."""


def train_cnn(
    images: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    recipe: Recipe,
    *,
    indices: np.ndarray | None = None,
    seed: int = 0,
    device: torch.device = CPU,
    on_step: Callable[[], object] = lambda: None,
) -> Cnn:
    """Train on uint8 `images` [N, H, W, C], or on those at `indices`, which may repeat. Return the CNN in eval mode."""
    pixels = torch.from_numpy(np.require(images, requirements=["C", "W"])).to(device)
    targets = torch.tensor(labels, dtype=torch.int64, device=device)
    indices = np.arange(len(labels)) if indices is None else indices
    rng, sample_count = np.random.default_rng(seed), recipe.steps * recipe.batch_size
    order = np.concatenate([rng.permutation(indices) for _ in range(0, sample_count, len(indices))])[:sample_count]
    with isolate_torch_state(seed, torch.get_num_threads(), pixels.device), torch.enable_grad(), disable_malloc_trim():
        network = Cnn(images.shape[1:], class_count, recipe.width)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        muon = Muon(parameter for parameter in network.parameters() if parameter.ndim == 4)
        adam = torch.optim.Adam([parameter for parameter in network.parameters() if parameter.ndim < 4], fused=True)
        for step, batch in enumerate(torch.from_numpy(order).to(device).split(recipe.batch_size)):
            logits = network(augment_images(pixels[batch], recipe.flips))[1]
            nn.functional.cross_entropy(logits, targets[batch], label_smoothing=_LABEL_SMOOTHING).backward()
            decay = (1 - step / recipe.steps) * min(1, _REFERENCE_STEPS / recipe.steps) ** 0.5
            adam.param_groups[0]["lr"] = decay * _OTHER_LEARNING_RATE
            adam.step()
            muon.step(decay * _CONV_LEARNING_RATE)
            network.zero_grad()
            on_step()
    for parameter in network.head.parameters():
        parameter.detach().div_(_SOFTMAX_TEMPERATURE)
    return network.eval()


def augment_images(images: Tensor, flips: tuple[str, ...]) -> Tensor:
    """Shift each of `images` [N, H, W, C] at random, repeating its edge, and apply each flip with probability 1/2."""
    count, device = len(images), images.device
    coordinates = {}
    for flip, axis in FLIP_AXES.items():
        side = images.shape[axis]
        max_shift = int(side * _MAX_SHIFT_FRACTION)
        shifts = torch.randint(-max_shift, max_shift + 1, (count, 1), device=device)
        shifted = (torch.arange(side, device=device) + shifts).clamp(0, side - 1)
        is_flipped = torch.rand(count, 1, device=device) < (0.5 if flip in flips else 0)
        coordinates[axis] = torch.where(is_flipped, side - 1 - shifted, shifted)
    return images[
        torch.arange(count, device=device)[:, None, None], coordinates[1][:, :, None], coordinates[2][:, None]
    ]
