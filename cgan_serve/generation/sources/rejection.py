"""Rejection sampling. Each image has its own sequence of draws, and is the first one that the classifier accepts.

No image therefore depends on another, and shards and resumed runs need no shared state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_data.images.transforms import to_pixels
from cgan_serve.generation.sources.classifier import Classifier
from cgan_serve.request import ImageRequest
from cgan_serve.runtime.executor import Executor

_DRAW_STRIDE = 2**32
_MAX_DRAWS = 10_000
"""Per image. Even at a fifth of the lowest pass rate that the probe accepts, 2 in 10^9 images need more."""
_PROBE_DRAWS, _PROBE_PASSES, _PROBE_BATCH_SIZE, _PROBE_SEED = 500, 5, 10, 0
_LOG_ODDS_MARGIN, _ROUNDING_MARGIN = 0.1, 1e-6


def get_noise_indices(indices: np.ndarray, redraw_counts: np.ndarray) -> np.ndarray:
    """Return the noise index of the draw that follows `redraw_counts` rejected ones. That of the first is `indices`."""
    return indices + redraw_counts.astype(np.int64) * _DRAW_STRIDE


class AcceptedImages(NamedTuple):
    pixels: np.ndarray
    probabilities: np.ndarray
    redraw_counts: np.ndarray


@dataclass(frozen=True)
class RejectionSampler:
    executor: Executor
    classifier: Classifier
    min_confidence: float

    def sample(self, request: ImageRequest) -> AcceptedImages:
        """Return the first accepted draw of each image of `request`, computed on the calling thread."""
        indices, labels, metadata = np.asarray(request.indices), request.conditions, self.executor.metadata
        pixels = np.empty((len(labels), *metadata.shape), np.uint8)
        probabilities = np.empty((len(labels), len(metadata.classes)), np.float32)
        pending, redraw_counts = np.arange(len(labels)), np.zeros(len(labels), np.uint16)
        for _ in range(_MAX_DRAWS):
            noise_indices = get_noise_indices(indices[pending], redraw_counts[pending])
            draws = request._replace(conditions=labels[pending], indices=noise_indices)
            pixels[pending], probabilities[pending] = self._draw_reproducibly(draws)
            pending = pending[_get_confidences(probabilities[pending], draws) < self.min_confidence]
            if not len(pending):
                return AcceptedImages(pixels, probabilities, redraw_counts)
            redraw_counts[pending] += 1
        raise self._make_error([f"{metadata.classes[labels[pending[0]]]!r} (0 of {_MAX_DRAWS:,} draws)"])

    def validate_pass_rates(self, labels: Sequence[int], truncation: float | None) -> None:
        """Raise if under 1% of the draws of one of `labels` pass. The seed is fixed, so that all shards agree."""

        def probe_class(label: int) -> str | None:
            confidences = np.empty(0)
            for start in range(0, _PROBE_DRAWS, _PROBE_BATCH_SIZE):
                indices = range(start, start + _PROBE_BATCH_SIZE)
                request = ImageRequest(np.full(len(indices), label), indices, _PROBE_SEED, truncation)
                confidences = np.append(confidences, _get_confidences(self._draw(request)[1], request))
                if (pass_count := (confidences >= self.min_confidence).sum()) >= _PROBE_PASSES:
                    return None
            name = self.executor.metadata.classes[label]
            return f"{name!r} ({pass_count} of {_PROBE_DRAWS} draws; the highest is {confidences.max():.3g})"

        if failures := list(filter(None, self.executor.map(probe_class, labels))):
            raise self._make_error(failures)

    def _draw(self, request: ImageRequest) -> tuple[np.ndarray, np.ndarray]:
        pixels = to_pixels(self.executor.run_job(request))
        return pixels, self.classifier.classify(pixels)

    def _draw_reproducibly(self, request: ImageRequest) -> tuple[np.ndarray, np.ndarray]:
        """Recompute each draw near the threshold alone, so that rounding in a batch cannot decide if it passes."""
        (pixels, probabilities), threshold = self._draw(request), self.min_confidence
        margin = _LOG_ODDS_MARGIN * threshold * (1 - threshold) + _ROUNDING_MARGIN
        for row in np.flatnonzero(np.abs(_get_confidences(probabilities, request) - threshold) <= margin):
            rows = slice(row, row + 1)
            pixels[rows], probabilities[rows] = self._draw(request.select_rows(rows))
        return pixels, probabilities

    def _make_error(self, failures: list[str]) -> InputError:
        return InputError(
            f"Too few images reach min_confidence={self.min_confidence:g} (--min-confidence) for "
            f"{format_list(failures, 5)}. Lower it, or train the generator for longer."
        )


def _get_confidences(probabilities: np.ndarray, request: ImageRequest) -> np.ndarray:
    """Return the probability of each image's label. In float32, a comparison would round the threshold."""
    return probabilities[np.arange(len(probabilities)), request.conditions].astype(np.float64)
