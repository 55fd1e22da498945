"""The checks that a GPU worker must pass before it serves a request."""

from collections.abc import Callable
from itertools import product

import numpy as np

from cgan_serve.model_file import noise
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.model_file.reference_pixels import ReferencePixels, convert_to_grey_levels
from cgan_serve.runtime.cuda.onnx_worker import OnnxWorker

_MAX_REPLAY_ERROR = 2  # In grey levels. Some cuDNN algorithms sum in a varying order.

RunBatch = Callable[[OnnxWorker, np.ndarray, np.ndarray], np.ndarray]


def has_correct_replay(worker: OnnxWorker, metadata: Metadata, run_batch: RunBatch) -> bool:
    """Replay each graph on two different inputs, and compare the images with those of uncaptured runs.

    The first uncaptured run overwrites any freed memory that the second replay still reads.
    """

    def run_in_mode(use_graphs: bool, z: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        worker.use_graphs = use_graphs
        return run_batch(worker, z, conditions)

    for size, seed in product(worker.batch_sizes, (1, 0)):
        inputs = (
            metadata.generate_z([noise.NoiseRange(seed, 0, size, None)]),
            metadata.input_condition.make_dummy_inputs(size + seed)[seed:],
        )
        replayed, expected = run_in_mode(True, *inputs), run_in_mode(False, *inputs)
        if not np.array_equal(replayed, expected):
            errors = convert_to_grey_levels(replayed) - convert_to_grey_levels(expected)
            if not np.abs(errors).max() <= _MAX_REPLAY_ERROR:
                return False
    return True


def verify_images(worker: OnnxWorker, metadata: Metadata, reference: ReferencePixels, run_batch: RunBatch) -> None:
    """Fill each batch size with the reference inputs, and raise `CganError` if any image is wrong."""
    ranges, conditions = reference.make_inputs(metadata)
    z = metadata.generate_z(ranges)
    for size in worker.batch_sizes:
        indices = np.arange(1, size + 1) % len(conditions)
        reference.verify(run_batch(worker, z[indices], conditions[indices]), indices, metadata.precision)
