"""Runs a model on a GPU.

Worker threads prepare the inputs, acquire a GPU worker for one batch, and copy its images from a pinned staging buffer
to the result. Several GPU workers run at once, so that copies overlap with kernels.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from cgan_base.errors import CganError
from cgan_serve.model_file import reference_pixels
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.reference_pixels import ReferencePixels
from cgan_serve.runtime.cuda import self_check
from cgan_serve.runtime.cuda.onnx_worker import OnnxWorker
from cgan_serve.runtime.cuda.stream import CudaStream, HostStream
from cgan_serve.runtime.executor import Executor
from cgan_serve.runtime.session import open_session

Item = TypeVar("Item")

_ONNX_WORKER_COUNT, _STAGING_BUFFER_COUNT = 2, 8
_MAX_RUNNING_COUNT = 64


class _GraphCaptureLock:
    """While onnxruntime captures a CUDA graph, no other thread may allocate on the device or wait for it."""

    def __init__(self) -> None:
        self.shared, self._capture_lock = threading.Semaphore(_MAX_RUNNING_COUNT), threading.Lock()

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self._capture_lock:
            for _ in range(_MAX_RUNNING_COUNT):
                self.shared.acquire()
            try:
                yield
            finally:
                self.shared.release(_MAX_RUNNING_COUNT)


_capture_lock = _GraphCaptureLock()


class _Pool(Generic[Item]):
    def __init__(self, items: Sequence[Item]) -> None:
        self._idle_items: SimpleQueue[Item] = SimpleQueue()
        for item in items:
            self._idle_items.put(item)

    @contextmanager
    def acquire(self) -> Iterator[Item]:
        item = self._idle_items.get()
        try:
            yield item
        finally:
            self._idle_items.put(item)


class CudaExecutor(Executor):
    """With `device="cpu"`, onnxruntime workers run on the CPU, for tests. `verify=False` skips the comparison with the
    reference pixels, for export, which compares with PyTorch instead.
    """

    def __init__(self, model: ModelFile, threads: int, device: str = "cuda", verify: bool = True) -> None:
        self._device, self._verify = device, verify
        super().__init__(model, max(threads, _ONNX_WORKER_COUNT))

    def _open_sessions(self) -> None:
        """Use a new thread, whose current CUDA device is device 0, whichever device the caller has selected."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._open_workers).result()

    def _open_workers(self) -> None:
        self._stream = CudaStream() if self._device == "cuda" else HostStream()
        self._reference = self._load_reference() if self._verify else None
        with _capture_lock.acquire_exclusive():
            workers = [OnnxWorker(self._model, self._device) for _ in range(_ONNX_WORKER_COUNT)]
        self._start_workers(workers)

    def _load_reference(self) -> ReferencePixels:
        """A file without stored pixels is compared with its own images on the CPU."""
        model = self._model
        if reference := model.read_entry(reference_pixels.ENTRY_KEY, ReferencePixels.from_dict):
            return reference
        model.validate_signature(session := open_session(model.content, model.name, self.threads))
        name = model.metadata.input_condition.name
        return ReferencePixels.record(
            model.metadata, lambda z, conditions: session.run(None, {"z": z, name: conditions})[0]
        )

    def _start_workers(self, workers: Sequence[OnnxWorker]) -> None:
        output = self.metadata.output
        self.batch_size = self.job_size = workers[0].batch_sizes[-1]
        with _capture_lock.shared:
            shape = (self.batch_size, *output.shape)
            self._staging_buffers = _Pool(
                [self._stream.allocate_host(shape, output.dtype) for _ in range(_STAGING_BUFFER_COUNT)]
            )
        for worker in workers:
            if worker.use_graphs:
                worker.use_graphs = self_check.has_correct_replay(worker, self.metadata, self._run_on_worker)
                if not worker.use_graphs:
                    self.note = f"A CUDA graph of {self._model.name} replayed wrongly, so it runs without CUDA graphs."
            if self._reference:
                try:
                    self_check.verify_images(worker, self.metadata, self._reference, self._run_on_worker)
                except CganError as error:
                    raise CganError(
                        f"The GPU computes wrong images for {self._model.name}: {error}. "
                        "Export it for the CPU, or try another onnxruntime-gpu version or driver."
                    ) from None
        self._workers = _Pool(workers)

    def _run_on_worker(self, worker: OnnxWorker, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        with self._staging_buffers.acquire() as staged, _capture_lock.shared:
            worker.run(z, conditions, staged.ctypes.data)
            return staged[: len(z)].copy()

    def _split_into_jobs(self, count: int) -> Iterator[slice]:
        """Use full batches: dividing the remainder among the threads would only make smaller, slower batches."""
        return (slice(start, min(start + self.job_size, count)) for start in range(0, count, self.job_size))

    def run_batch(self, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        self._compute_images(z, conditions, out := self.allocate_images(len(z)), use_intra_op=False)
        return out

    def _compute_images(self, z: np.ndarray, conditions: np.ndarray, out: Any, use_intra_op: bool) -> None:
        """`out` is an array, or a contiguous torch tensor on the device."""
        for rows in self._split_into_jobs(len(z)):
            if isinstance(out, np.ndarray):
                with self._staging_buffers.acquire() as staged:
                    self._run_on_idle_worker(z[rows], conditions[rows], staged.ctypes.data)
                    out[rows] = staged[: rows.stop - rows.start]
            else:
                self._run_on_idle_worker(z[rows], conditions[rows], out[rows].data_ptr())

    def _run_on_idle_worker(self, z: np.ndarray, conditions: np.ndarray, destination: int) -> None:
        with self._workers.acquire() as worker, _capture_lock.shared:
            worker.run(z, conditions, destination)
