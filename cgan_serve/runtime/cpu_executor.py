"""Runs a model on the CPU: each core has one worker thread, which computes batches that fit its cache."""

import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cgan_base.errors import InputError, get_first_line
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.runtime.executor import Executor
from cgan_serve.runtime.session import open_session

MIN_BATCH_SIZE = 6
"""Batch sizes are multiples of this, because onnxruntime's matrix kernels process 6 or 12 rows at a time."""

_MAX_BATCH_SIZE = 48
_CACHE_BYTES = 6 * 2**20
_JOB_BYTES = 32 * 2**20
_MIN_INTRA_OP_WEIGHT_BYTES = 2**20  # A smaller model's operators are too short to gain from several threads.


def compute_batch_size(metadata: Metadata) -> int:
    """Return how many images fit one core's cache, or more if reading the weights would dominate such a batch."""
    capacity = max(_CACHE_BYTES, metadata.weight_bytes // 4)
    return min(MIN_BATCH_SIZE * max(capacity // (MIN_BATCH_SIZE * metadata.working_bytes), 1), _MAX_BATCH_SIZE)


class CpuExecutor(Executor):
    """All worker threads run one single-threaded session, so they share its weights."""

    def _open_sessions(self) -> None:
        model, metadata = self._model, self.metadata
        self.batch_size = compute_batch_size(metadata)
        self.job_size = self.batch_size * max(1, _JOB_BYTES // (self.batch_size * metadata.working_bytes))
        self._session = open_session(model.content, model.name)
        model.validate_signature(self._session)
        # onnxruntime plans one block of memory for the first batch size that it runs. Other sizes take each buffer
        # from an arena that the threads share, so buffers move between the cores' caches.
        z, conditions = (np.zeros((self.batch_size, *spec.shape), spec.dtype) for spec in metadata.inputs)
        try:  # Use the last label, since the metadata may list more classes than the graph has.
            self.run_batch(z, conditions + max(len(metadata.classes) - 1, 0))
        except Exception as error:  # The runtime's errors share no other base class.
            raise InputError(
                f"{model.name} fails on the inputs that its metadata declares: {get_first_line(error)}"
            ) from None
        self._intra_op_session: Any = None
        self._intra_op_lock = threading.Lock()

    def _split_into_jobs(self, count: int) -> Iterator[slice]:
        """Full jobs come first. The remainder is divided evenly, so that the threads finish together."""
        remainder = count % (self.threads * self.job_size)
        yield from (slice(start, start + self.job_size) for start in range(0, count - remainder, self.job_size))
        boundaries = {count - remainder * index // self.threads for index in range(self.threads + 1)}
        yield from (slice(*pair) for pair in pairwise(sorted(boundaries)))

    def run_batch(self, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        return self._run_session(self._session, z, conditions)

    def _run_session(self, session: Any, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        return session.run(None, {"z": z, self.metadata.input_condition.name: conditions})[0]

    def _compute_images(self, z: np.ndarray, conditions: np.ndarray, out: np.ndarray, use_intra_op: bool) -> None:
        """One caller at a time uses the multi-threaded session. Concurrent callers use their own thread instead."""
        use_intra_op = use_intra_op and self.threads > 1 and self.metadata.weight_bytes >= _MIN_INTRA_OP_WEIGHT_BYTES
        if use_intra_op and self._intra_op_lock.acquire(blocking=False):
            try:
                if self._intra_op_session is None:
                    self._intra_op_session = open_session(self._model.content, self._model.name, self.threads)
                out[:] = self._run_session(self._intra_op_session, z, conditions)
            finally:
                self._intra_op_lock.release()
        else:
            for start in range(0, len(conditions), self.batch_size):
                rows = slice(start, start + self.batch_size)
                out[rows] = self._run_session(self._session, z[rows], conditions[rows])
