"""Data-parallel training under torchrun. A single process has a `world_size` of 1."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from cgan_base.errors import InputError
from cgan_base.hardware import resolve_threads, validate_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files and reports progress."""
        return self.rank == 0

    def resolve_thread_count(self, requested: int | None) -> int:
        local_process_count = (
            int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.world_size > 1 and requested is None else 1
        )
        return max(resolve_threads(requested) // local_process_count, 1)

    def wrap_ddp(self, network: nn.Module) -> nn.Module:
        """Return a module whose backward pass averages gradients. Batch norm uses each process's own batch."""
        return nn.parallel.DistributedDataParallel(network) if self.world_size > 1 else network

    def all_gather_object(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def init_distributed(device: str) -> Iterator[DistributedContext]:
    torch_device = torch.device("cpu")
    if validate_device(device) == "cuda" or (device == "auto" and _has_working_gpus()):
        torch_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if not torch.cuda.is_available() or torch_device.index >= torch.cuda.device_count():
            raise InputError(
                f"PyTorch finds no device {torch_device}. Use a CUDA build of it and a GPU for each process."
            )
        torch.cuda.set_device(torch_device)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield DistributedContext(torch_device)
        return
    if not distributed.is_initialized():
        # The group lives until exit: a second group would read the first's addresses from torchrun's store.
        distributed.init_process_group(distributed.get_default_backend_for_device(torch_device))
        atexit.register(_destroy_process_group)
    yield DistributedContext(torch_device, distributed.get_rank(), distributed.get_world_size())
    distributed.barrier()


def _has_working_gpus() -> bool:
    """Return whether each process on this machine has a GPU on which PyTorch can run a kernel."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not torch.cuda.is_available() or torch.cuda.device_count() < process_count:
        return False
    try:
        torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add_(1).item()
    except RuntimeError:  # This build has no kernels for the GPU, or the GPU's memory is full.
        return False
    return True


def _destroy_process_group() -> None:
    """A process that exits while the group's threads run is aborted. DDP modules keep the group alive."""
    gc.collect()
    if distributed.is_initialized():
        distributed.destroy_process_group()
