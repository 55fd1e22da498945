"""Builds the content of consecutive rows: generates or reads their images, classifies them and encodes them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgan_data.formats.common.writer import PROBABILITIES, SYNTHETIC, Chunk
from cgan_data.images.encoding import ENCODINGS
from cgan_data.images.transforms import to_pixels
from cgan_serve.generation.sources.classifier import Classifier
from cgan_serve.generation.sources.real_images import RealImages
from cgan_serve.generation.sources.rejection import RejectionSampler
from cgan_serve.generation.spec import GenerationSpec
from cgan_serve.request import ImageRequest
from cgan_serve.runtime.executor import Executor


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The data that a `GenerationSpec` identifies by hashes, except the model. It is picklable."""

    inputs: np.ndarray | None
    real: RealImages | None
    classifier: Classifier | None


class Job(NamedTuple):
    """The consecutive rows from `start`, within one split."""

    start: int
    indices: np.ndarray
    conditions: np.ndarray


def validate_pass_rates(executor: Executor, spec: GenerationSpec, sources: Sources) -> None:
    """Raise if `spec` needs synthetic images of a class that almost never reaches its `min_confidence`."""
    if sources.classifier and spec.min_confidence is not None:
        sampler = RejectionSampler(executor, sources.classifier, spec.min_confidence)
        sampler.validate_pass_rates(np.flatnonzero(spec.counts).tolist(), spec.truncation)


def build_chunk(executor: Executor, spec: GenerationSpec, sources: Sources, job: Job) -> tuple[Chunk, np.ndarray]:
    """Return the chunk, and the number of rejected draws of each of its synthetic images."""
    classifier, condition = sources.classifier, executor.metadata.condition
    is_synthetic, fields = job.indices < spec.order.synthetic_count, {}
    indices = spec.order.get_synthetic_indices(range(job.start, job.start + len(job.indices)))
    conditions = job.conditions[is_synthetic] if sources.real else job.conditions
    request = ImageRequest(conditions, indices, spec.seed, spec.truncation)
    if indices and classifier and spec.min_confidence is not None:
        sampler = RejectionSampler(executor, classifier, spec.min_confidence)
        pixels, fields[PROBABILITIES], redraw_counts = sampler.sample(request)
    else:
        pixels = to_pixels(executor.run_job(request) if indices else executor.allocate_images(0))
        redraw_counts = np.zeros(len(pixels), np.uint16)
        if classifier:
            fields[PROBABILITIES] = classifier.classify(pixels)
    if sources.real:
        real_pixels = sources.real.read_pixels(job.indices[~is_synthetic] - spec.order.synthetic_count)
        pixels, fields[SYNTHETIC] = _merge_rows(is_synthetic, pixels, real_pixels), is_synthetic
        if classifier:
            fields[PROBABILITIES] = _merge_rows(is_synthetic, fields[PROBABILITIES], classifier.classify(real_pixels))
    files = list(map(ENCODINGS[spec.image_format].encode, pixels)) if spec.image_format else []
    chunk = Chunk(
        start=job.start,
        indices=job.indices,
        conditions=job.conditions,
        pixels=pixels,
        files=files,
        condition_files=list(map(condition.encode, job.conditions)) if condition and files else [],
        extra_fields={name: fields[name] for name in spec.extra_fields},
    )
    return chunk, redraw_counts


def _merge_rows(is_synthetic: np.ndarray, synthetic_rows: np.ndarray, real_rows: np.ndarray) -> np.ndarray:
    rows = np.empty((len(is_synthetic), *real_rows.shape[1:]), real_rows.dtype)
    rows[is_synthetic], rows[~is_synthetic] = synthetic_rows, real_rows
    return rows
