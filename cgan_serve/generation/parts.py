"""Generates parts. A single process, a shard and a Ray worker all call `generate_parts`.

Worker threads sample and encode chunks. Each part has one writer thread, which checksums the chunks, writes them and
flushes them to disk. Those steps are sequential within a file, so several parts are written concurrently.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import pairwise

import numpy as np

from cgan_data.formats.common.writer import Chunk
from cgan_serve.generation.chunks import Job, Sources, build_chunk
from cgan_serve.generation.output.transaction import OutputTransaction
from cgan_serve.generation.output.writers import create_writer
from cgan_serve.sampler import Sampler

_MAX_WRITERS = {"cpu": 2, "cuda": 12}
_MAX_PENDING_BYTES = 2 * 2**30


def count_writers(device: str, threads: int) -> int:
    """Return how many parts to write concurrently. On a CPU, a second writer uses the cores while the first syncs."""
    return min(_MAX_WRITERS[device], threads)


def generate_parts(
    sampler: Sampler,
    output: OutputTransaction,
    parts: Sequence[int],
    on_progress: Callable[[int], object],
    sources: Sources,
) -> None:
    """Write `parts` and their checksums. `on_progress` receives each chunk's image count, one call at a time."""
    spec, executor, condition = output.spec, sampler.executor, sampler.metadata.condition
    writer = create_writer(output)
    # `executor.map` buffers this many bytes of pending chunks for each writer thread.
    pending_bytes = (2 * executor.threads + 1) * executor.job_size * math.prod(spec.shape)
    thread_count = min(count_writers(sampler.device, executor.threads), len(parts), _MAX_PENDING_BYTES // pending_bytes)
    stop_requested, progress_lock = threading.Event(), threading.Lock()

    def iterate_jobs(part: int) -> Iterator[Job]:
        rows, job_size = spec.get_part_rows(part), executor.job_size
        indices = spec.order.get_indices(rows)
        labels = spec.order.get_labels(indices)  # A whole part's labels cost little more than one job's.
        # Jobs are aligned to absolute rows, so that batches do not depend on the thread count or on resumption.
        boundaries = range(rows.start // job_size * job_size + job_size, rows.stop, job_size)
        for start, stop in pairwise([rows.start, *boundaries, rows.stop]):
            selection = slice(start - rows.start, stop - rows.start)
            conditions = spec.get_conditions(indices[selection], sources.inputs) if condition else labels[selection]
            yield Job(start, indices[selection], conditions)

    def generate_chunk(job: Job) -> tuple[Chunk, np.ndarray]:
        chunk, redraw_counts = build_chunk(executor, spec, sources, job)
        return writer.process_chunk(chunk), redraw_counts

    def generate_part(part: int) -> None:
        part_redraw_counts = []

        def iterate_chunks(results: Iterator[tuple[Chunk, np.ndarray]]) -> Iterator[Chunk]:
            for chunk, redraw_counts in results:
                if stop_requested.is_set():
                    raise CancelledError
                part_redraw_counts.append(redraw_counts)
                yield chunk
                with progress_lock:
                    on_progress(len(chunk.pixels))

        output.require_started()
        with closing(executor.map(generate_chunk, iterate_jobs(part))) as results:
            checksum = writer.write_part(part, iterate_chunks(results))
        if spec.min_confidence is not None:
            checksum = checksum.add_redraw_counts(np.concatenate(part_redraw_counts))
        output.write_part_checksum(part, checksum)

    if thread_count <= 1:
        for part in parts:
            generate_part(part)
        return
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="cgan-writer")
    try:
        for future in as_completed([pool.submit(generate_part, part) for part in parts]):
            future.result()
    finally:
        stop_requested.set()
        pool.shutdown(cancel_futures=True)
