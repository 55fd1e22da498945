"""Dynamic batching: packs concurrent requests into batches, on one worker thread per core.

An idle worker takes whatever is queued and never waits for a batch to fill, so batches grow only when requests arrive
while the workers are busy. A job with rows remaining moves to the back of the queue, so large and small requests share
the workers round-robin.
"""

import asyncio
import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from cgan_serve.http.metrics import Metrics
from cgan_serve.http.registry import LoadedModel
from cgan_serve.request import ImageRequest


@dataclass(eq=False)
class Job:
    loaded_model: LoadedModel
    request: ImageRequest
    future: asyncio.Future[None]
    """Done when `images` is filled."""
    images: np.ndarray = field(init=False)
    started_row_count: int = 0
    finished_row_count: int = 0

    def __post_init__(self) -> None:
        self.images = self.loaded_model.sampler.executor.allocate_images(len(self.request.conditions))


JobSlice = tuple[Job, slice]


class Batcher:
    def __init__(self, threads: int, metrics: Metrics) -> None:
        self._metrics = metrics
        self._state_changed = threading.Condition()
        self._queue: deque[Job] = deque()
        self._queued_row_count = self._idle_worker_count = 0
        self._is_closed = False
        self._workers = [threading.Thread(target=self._run_worker, name=f"cgan-http-{i}") for i in range(threads)]

    def __enter__(self) -> "Batcher":
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._state_changed:
            self._is_closed = True
            self._state_changed.notify_all()
        for worker in self._workers:
            worker.join()

    def submit(self, job: Job) -> None:
        with self._state_changed:
            self._queue.append(job)
            self._queued_row_count += len(job.images)
            self._state_changed.notify(len(job.images))

    def cancel(self, job: Job) -> None:
        """Discard the rows of `job` that no worker has started."""
        with self._state_changed:
            if job.started_row_count < len(job.images):
                self._queue.remove(job)
                self._queued_row_count -= len(job.images) - job.started_row_count

    def _run_worker(self) -> None:
        while self._process_next_batch():
            pass

    def _process_next_batch(self) -> bool:
        """Return False when the batcher is closed."""
        with self._state_changed:
            self._idle_worker_count += 1
            self._state_changed.wait_for(lambda: self._queue or self._is_closed)
            self._idle_worker_count -= 1
            if self._is_closed:
                return False
            use_intra_op = self._idle_worker_count == len(self._workers) - 1 and self._queued_row_count == 1
            job_slices = self._dequeue_rows()
        failure = None
        try:
            finished_jobs = self._compute_rows(job_slices, use_intra_op)
        except Exception as error:  # Each of these requests raises it, and the worker keeps running.
            finished_jobs, failure = [job for job, _ in job_slices], error
        if finished_jobs and not (loop := finished_jobs[0].future.get_loop()).is_closed():
            loop.call_soon_threadsafe(_resolve_futures, finished_jobs, failure)
        return True

    def _dequeue_rows(self) -> list[JobSlice]:
        """Take this worker's rows from the first job, and from later jobs for the same model."""
        loaded_model = self._queue[0].loaded_model
        executor = loaded_model.sampler.executor
        # A short queue is divided among the idle workers. From a long one, each worker takes several full batches,
        # which reduces Python's overhead.
        short_queue_count = min(-(-self._queued_row_count // (self._idle_worker_count + 1)), executor.batch_size)
        long_queue_count = self._queued_row_count // len(self._workers) // executor.batch_size * executor.batch_size
        capacity, skipped_jobs = min(max(short_queue_count, long_queue_count), executor.job_size), []
        job_slices: list[JobSlice] = []
        while capacity and self._queue:
            job = self._queue.popleft()
            if job.loaded_model is not loaded_model:
                skipped_jobs.append(job)
                continue
            remaining_count = len(job.images) - job.started_row_count
            # A job that fills a worker by itself need not delay the rows that have been taken.
            if job_slices and remaining_count > executor.job_size:
                skipped_jobs.append(job)
                break
            row_count = min(capacity, remaining_count)
            job_slices.append((job, slice(job.started_row_count, job.started_row_count + row_count)))
            job.started_row_count += row_count
            self._queued_row_count -= row_count
            capacity -= row_count
            if job.started_row_count < len(job.images):
                self._queue.append(job)
        self._queue.extendleft(reversed(skipped_jobs))
        return job_slices

    def _compute_rows(self, job_slices: list[JobSlice], use_intra_op: bool) -> list[Job]:
        """Compute the images of `job_slices`, and return the jobs that this finishes."""
        loaded_model = job_slices[0][0].loaded_model
        executor = loaded_model.sampler.executor
        requests = [job.request.select_rows(rows) for job, rows in job_slices]
        images = executor.run_job(*requests, use_intra_op=use_intra_op)
        self._metrics.images.labels(loaded_model.name).inc(len(images))
        self._metrics.batches.labels(loaded_model.name).inc(-(-len(images) // executor.batch_size))
        for job, rows in job_slices:
            job.images[rows], images = images[: rows.stop - rows.start], images[rows.stop - rows.start :]
        with self._state_changed:
            for job, rows in job_slices:
                job.finished_row_count += rows.stop - rows.start
            return [job for job, _ in job_slices if job.finished_row_count == len(job.images)]


def _resolve_futures(jobs: list[Job], failure: Exception | None) -> None:
    for future in (job.future for job in jobs if not job.future.done()):
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(None)
