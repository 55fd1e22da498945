"""An infinite iterator of class-balanced batches, for training loops."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from cgan_base.errors import InputError
from cgan_base.validation import resolve_seed, resolve_shard, validate_int
from cgan_serve.request import ImageRequest
from cgan_serve.runtime import tensors
from cgan_serve.runtime.executor import Executor

Batch = tuple[Any, Any]
"""(images, labels), as arrays or torch tensors."""

_MAX_BATCH_SIZE = _MAX_SHARD_COUNT = 2**20
_MAX_START_INDEX = 2**62  # Half of the indices remain, so that the iterator never reaches the last one.


def get_data_loader_worker() -> tuple[int, int]:
    """Return (index, count) of this PyTorch DataLoader worker, or (0, 1) outside a worker, without importing torch."""
    module = sys.modules.get("torch.utils.data")
    worker = module and module.get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class _ShardSequence:
    """The images of one shard from its position `start` on. With K labels, image i has the label `labels[i mod K]`.

    A cycle is K consecutive images. Cycles, not batches, are assigned to the shards and to the DataLoader workers
    round-robin, so that each is balanced at any batch size.
    """

    labels: np.ndarray
    seed: int
    truncation: float | None
    shard: tuple[int, int]
    start: int

    def create_request(self, worker_positions: np.ndarray, worker: tuple[int, int]) -> ImageRequest:
        shard_positions = self.start + self._interleave_cycles(worker_positions, *worker)
        indices = self._interleave_cycles(shard_positions, *self.shard)
        return ImageRequest(self.labels[indices % len(self.labels)], indices, self.seed, self.truncation)

    def _interleave_cycles(self, positions: np.ndarray, part_index: int, part_count: int) -> np.ndarray:
        """Convert `positions` in one of `part_count` parts to positions in the sequence that the parts divide."""
        cycles, offsets = np.divmod(positions, len(self.labels))
        return (cycles * part_count + part_index) * len(self.labels) + offsets


class BatchIterator(Iterator[Batch]):
    """`get_executor` must be picklable and return this process's executor. Without `torch_device`, it yields arrays."""

    def __init__(
        self,
        get_executor: Callable[[], Executor],
        *,
        batch_size: int,
        labels: np.ndarray,
        seed: int | None,
        start: int,
        shard: tuple[int, int],
        truncation: float | None,
        torch_device: str | None,
    ) -> None:
        shard = resolve_shard(shard, _MAX_SHARD_COUNT)
        if shard[1] > 1 and seed is None:
            raise InputError("Shards need a seed. Pass the same seed to all of them.")
        if not len(labels):
            raise InputError("classes is empty. Pass at least one class or label, or None for all classes.")
        self.seed = resolve_seed(seed)
        start = validate_int("start", start, 0, _MAX_START_INDEX // shard[1])
        self._sequence = _ShardSequence(
            labels=labels.copy(), seed=self.seed, truncation=truncation, shard=shard, start=start
        )
        self._batch_size = validate_int("batch_size", batch_size, 1, _MAX_BATCH_SIZE)
        self._get_executor, self._torch_device = get_executor, torch_device
        # Reject an oversized batch and a missing torch now, not at the first step.
        get_executor().allocate_images(self._batch_size)
        if torch_device:
            tensors.import_torch()
        self._yielded_image_count = 0
        self._prefetcher: tuple[int, Iterator[Batch]] | None = None
        """The id of the process that is prefetching, and its batches."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prefetcher": None}

    def __next__(self) -> Batch:
        # Jobs that were submitted before a fork never finish in the child.
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is None or prefetcher[0] != os.getpid():
            batches = _iterate_batches(
                self._get_executor(), self._sequence, self._batch_size, self._yielded_image_count
            )
            prefetcher = os.getpid(), batches
        images, labels = next(prefetcher[1])
        self._prefetcher = prefetcher
        self._yielded_image_count += self._batch_size
        if self._torch_device:
            torch = tensors.import_torch()
            return torch.from_numpy(images).to(self._torch_device), torch.from_numpy(labels).to(self._torch_device)
        return images, labels


def _iterate_batches(executor: Executor, sequence: _ShardSequence, batch_size: int, offset: int) -> Iterator[Batch]:
    """Yield this DataLoader worker's batches, starting `offset` images into its part of `sequence`.

    As a method, this would form a reference cycle, and a discarded `BatchIterator` would not be freed at once.
    """
    worker = get_data_loader_worker()
    # A chunk is either one job of several small batches, or one large batch of several equal jobs.
    jobs_per_chunk = -(-batch_size // executor.job_size)
    batches_per_chunk = max(1, executor.job_size // batch_size)
    chunk_size = batch_size * batches_per_chunk

    def iterate_job_positions() -> Iterator[np.ndarray]:
        for start in count(offset, chunk_size):
            yield from np.array_split(np.arange(start, start + chunk_size), jobs_per_chunk)

    def run_job(positions: np.ndarray) -> Batch:
        request = sequence.create_request(positions, worker)
        return executor.run_job(request), request.conditions

    results = executor.prefetch(run_job, iterate_job_positions(), prefetch_count=2 * jobs_per_chunk)
    while True:
        images, labels = map(np.concatenate, zip(*islice(results, jobs_per_chunk), strict=True))
        yield from zip(np.split(images, batches_per_chunk), np.split(labels, batches_per_chunk), strict=True)
