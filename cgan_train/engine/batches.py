"""Batches of real images and their conditions."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cgan_data.loading.dataset import Dataset

_MAX_REPRESENTATIVE_BYTES = 64 * 2**20


def _get_device_capacity(device: torch.device) -> int:
    """Return the bytes that a dataset may occupy on `device`: a third of a GPU's free memory, and 0 on a CPU."""
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else 0


class RealBatches(Iterator[tuple[Tensor, Tensor]]):
    """Yields images [N, C, H, W] in [-1, 1] and their conditions, in shuffled epochs, without end.

    An epoch contains each image (largest class size / its class size)^balance times, so `balance` 0 keeps the class
    distribution and 1 makes it uniform.
    """

    def __init__(self, dataset: Dataset, batch_size: int, balance: float, device: torch.device) -> None:
        self._dataset, self._batch_size, self._device = dataset, batch_size, device
        repeats = np.rint((max(dataset.counts) / np.array(dataset.counts)) ** balance).astype(np.int64)
        self._epoch_indices = torch.from_numpy(np.repeat(np.arange(len(dataset.labels)), repeats[dataset.labels]))
        stride = -(-dataset.conditions.nbytes // _MAX_REPRESENTATIVE_BYTES)
        self.representative_conditions = torch.from_numpy(dataset.conditions[self._epoch_indices.numpy()[::stride]])
        """The conditions of one epoch, or an evenly spaced subset of them."""
        self._device_tensors: list[Tensor] | None = None
        if dataset.images.nbytes + dataset.conditions.nbytes <= _get_device_capacity(device):
            self._device_tensors = [
                torch.tensor(array, device=device) for array in (dataset.images, dataset.conditions)
            ]
        self.pending_indices = torch.empty(0, dtype=torch.int64)
        """The remaining indices of this epoch, which a checkpoint stores."""

    def __next__(self) -> tuple[Tensor, Tensor]:
        while len(self.pending_indices) < self._batch_size:
            self.pending_indices = torch.cat(
                [self.pending_indices, self._epoch_indices[torch.randperm(len(self._epoch_indices))]]
            )
        indices = self.pending_indices[: self._batch_size]
        self.pending_indices = self.pending_indices[self._batch_size :]
        if self._device_tensors:
            indices = indices.to(self._device, non_blocking=True)
            images, conditions = (tensor[indices] for tensor in self._device_tensors)
        else:
            arrays = (self._dataset.images, self._dataset.conditions)
            images, conditions = (torch.from_numpy(array[indices.numpy()]).to(self._device) for array in arrays)
        return images.permute(0, 3, 1, 2) / 127.5 - 1, conditions
