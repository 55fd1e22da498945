"""The base class of the executors, which turn requests into images on a pool of worker threads."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from cgan_base.errors import InputError
from cgan_serve.model_file.container import ModelFile
from cgan_serve.request import ImageRequest, build_model_inputs

Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_RESULT_BYTES = 16 * 2**30


class Executor(ABC):
    """One process's sessions and worker threads for a model. All methods are thread-safe.

    A batch is the images of one model call. A job is the batches that one thread computes in a row.
    """

    batch_size: int
    job_size: int
    """The images per job: a multiple of `batch_size`, large enough that Python's overhead is small."""

    def __init__(self, model: ModelFile, threads: int) -> None:
        self._model, self.metadata, self.threads = model, model.metadata, threads
        self.is_inherited = False
        """True in a forked child, which must not use this executor."""
        self.note: str | None = None
        """Why the model runs in a slower mode, if it does."""
        self._open_sessions()
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="cgan")
        _live_executors.add(self)

    @abstractmethod
    def _open_sessions(self) -> None:
        """Load the model, and set `batch_size` and `job_size`."""

    @abstractmethod
    def _split_into_jobs(self, count: int) -> Iterator[slice]:
        """Divide the rows of a request for `count` images into jobs."""

    @abstractmethod
    def _compute_images(self, z: np.ndarray, conditions: np.ndarray, out: Any, use_intra_op: bool) -> None:
        """Write the images for any number of rows to `out`."""

    @abstractmethod
    def run_batch(self, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        """Return the model's output for these inputs."""

    def allocate_images(self, count: int) -> np.ndarray:
        """Return an uninitialized array for `count` images, or raise `InputError` if it would be too large."""
        output = self.metadata.output
        if count * output.bytes > _MAX_RESULT_BYTES:
            raise InputError(
                f"{count:,} images are more than one call may return ({_MAX_RESULT_BYTES // 2**30} GiB). "
                "Request fewer per call, or use generate."
            )
        return np.empty((count, *output.shape), output.dtype)

    def run_request(self, request: ImageRequest, out: Any = None) -> Any:
        """Return the images of `request`, computed on all worker threads. Do not call this from a worker thread.

        `out` receives the images: an array or, for the CUDA executor, a contiguous torch tensor on the device.
        """
        count = len(request.conditions)
        images = self.allocate_images(count) if out is None else out
        if count >= max(self.threads, 2):
            jobs = self._split_into_jobs(count)
            for _ in self.map(lambda rows: self.run_job(request.select_rows(rows), out=images[rows]), jobs):
                pass
        elif count:
            self.run_job(request, out=images, use_intra_op=True)
        return images

    def run_job(self, *requests: ImageRequest, out: Any = None, use_intra_op: bool = False) -> Any:
        """Return the concatenated images of `requests`, computed on the calling thread. `out` is as in `run_request`.

        `use_intra_op` lets all cores share each operator, which suits a job that is too small to divide.
        """
        z, conditions = build_model_inputs(self.metadata, requests)
        images = self.allocate_images(len(conditions)) if out is None else out
        self._compute_images(z, conditions, images, use_intra_op)
        return images

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        """Call `function` on the worker threads and yield the results in order. No job outlives the generator."""
        pending: deque[Future[Result]] = deque()
        try:
            yield from self._map_in_order(function, jobs, pending, prefetch_count=0)
        finally:
            wait([future for future in pending if not future.cancel()])

    def prefetch(self, function: Callable[[Job], Result], jobs: Iterable[Job], prefetch_count: int) -> Iterator[Result]:
        """Like `map`, with at least `prefetch_count` jobs submitted in advance.

        Closing the iterator never blocks, so it may be garbage collected on any thread or after a fork.
        """
        return self._map_in_order(function, jobs, deque(), prefetch_count)

    def _map_in_order(
        self,
        function: Callable[[Job], Result],
        jobs: Iterable[Job],
        pending: deque[Future[Result]],
        prefetch_count: int,
    ) -> Iterator[Result]:
        """Only a few jobs are queued at a time, so `jobs` may be infinite and other callers do not starve."""

        def pop_oldest_result() -> Result:
            pending[0].exception()  # Wait before popping, so that the job is still in `pending` after Ctrl-C.
            return pending.popleft().result()

        for job in jobs:
            pending.append(self._pool.submit(function, job))
            if len(pending) > max(prefetch_count, 2 * self.threads):
                yield pop_oldest_result()
        while pending:
            yield pop_oldest_result()


_live_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _leak_inherited_executors() -> None:
    """A forked child has none of its parent's threads, so it would hang if it used or freed their sessions."""
    for executor in _live_executors:
        executor.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(executor))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_executors)
