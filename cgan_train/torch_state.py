"""Isolates the calling program from cgan's changes to PyTorch's global state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def _get_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def seed_generators(seed: int, device: torch.device) -> None:
    for generator in _get_generators(device):
        generator.manual_seed(seed)


def get_random_state(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in _get_generators(device)]


def set_random_state(states: list[Tensor], device: torch.device) -> None:
    """Restore `states`. A run may resume on another device type, which has more or fewer generators."""
    for generator, state in zip(_get_generators(device), states, strict=False):
        generator.set_state(state)


@contextmanager
def isolate_torch_state(seed: int, threads: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch and set its thread count, and restore the caller's state on exit."""
    previous_threads, previous_state = torch.get_num_threads(), get_random_state(device)
    torch.set_num_threads(threads)
    seed_generators(seed, device)
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)
        set_random_state(previous_state, device)
