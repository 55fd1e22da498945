"""Compares an exported model with the images that PyTorch computes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, takewhile
from typing import SupportsIndex

import numpy as np
import torch
from tqdm import tqdm

from cgan_base.errors import CganError, InputError, get_first_line
from cgan_base.hardware import resolve_threads
from cgan_data.conditions import Condition, LabelCondition
from cgan_data.conditions.spatial import SpatialCondition
from cgan_data.images.transforms import Shape, to_pixels
from cgan_export.output_range import resolve_black_level
from cgan_export.sources.loader import Source
from cgan_serve.model_file import noise, reference_pixels
from cgan_serve.model_file.container import ModelFile
from cgan_serve.runtime.cpu_executor import CpuExecutor
from cgan_serve.runtime.cuda.executor import CudaExecutor
from cgan_serve.runtime.devices import choose_device
from cgan_serve.runtime.executor import Executor

_BATCH_SIZES = (1, 2, 5, 16)
_MIN_PSNR = {"fp16": 40, "int8": 35}
_REFERENCE_BATCH_SIZE = 8
_MIN_CALIBRATION_IMAGE_COUNT = 128
_RANGE_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """The differences between the exported model and PyTorch."""

    images: int
    """The number of images that were compared."""
    max_error: float
    """The largest absolute difference, in grey levels on a scale of 0 to 255."""
    share_differing: float
    """The fraction of 8-bit values that differ."""
    psnr: float
    """The lowest PSNR of any class in dB, or of any image for a model without classes."""
    simulated: bool = False
    """Whether fp16 rounding was simulated on a CPU instead of measured on a GPU."""


def _make_conditions(condition: Condition) -> np.ndarray:
    """Return the conditions to verify on: every label in random order, or dummy inputs of another type."""
    count = sum(_BATCH_SIZES)
    if isinstance(condition, LabelCondition):
        return np.random.default_rng(0).permutation(condition.make_dummy_inputs(max(count, condition.class_count)))
    conditions = condition.make_dummy_inputs(count)
    if isinstance(condition, SpatialCondition):
        conditions[-2:] = conditions[-2:, :1, :1]  # Two constant images or masks.
    return conditions


class TorchReference:
    """Runs the generator in PyTorch. The constructor raises InputError unless it returns deterministic images."""

    def __init__(self, source: Source) -> None:
        self._source, self._conditions = source, _make_conditions(source.input_condition)
        indices = np.arange(_REFERENCE_BATCH_SIZE)
        batches = [self._run_generator(indices)]
        if np.abs(batches[0][:2] - self._run_generator(indices[:2])).max() > 1 / 255:
            raise InputError(
                "The generator returns different images for the same z and label. In eval mode, it must not draw "
                "random numbers or depend on the other images in the batch."
            )
        if source.range != "tanh":  # An explicit range of tanh is not checked, so it needs no larger sample.
            batches += [self._run_generator(indices + _REFERENCE_BATCH_SIZE * index) for index in (1, 2)]
        self.black_level = resolve_black_level(np.concatenate(batches), source.range)
        _, channel_count, height, width = batches[0].shape
        self.shape: Shape = (height, width, channel_count)

    def _generate_z(self, indices: np.ndarray) -> np.ndarray:
        return self._source.noise.generate_z(noise.split_into_ranges(0, indices), self._source.z_dim)

    @torch.no_grad()
    def _run_generator(self, indices: np.ndarray) -> np.ndarray:
        if len(indices) == 1:  # A module may squeeze a batch axis of size 1, which its traced graph does not do.
            return self._run_generator(indices.repeat(2))[:1]
        z, conditions = self._generate_z(indices), self._conditions[indices]
        try:
            images = self._source.generator(torch.from_numpy(z), torch.from_numpy(conditions))
        except Exception as error:  # The caller's code may raise anything.
            raise InputError(
                f"The generator fails on z of shape [{len(indices)}, {self._source.z_dim}] and labels up to "
                f"{conditions.max()}. Check z_dim and classes. {type(error).__name__}: {get_first_line(error)}"
            ) from error
        shape = list(images.shape) if isinstance(images, torch.Tensor) else []
        if len(shape) != 4 or shape[0] != len(indices) or shape[1] not in (1, 3):
            raise InputError(
                "The generator must return images [N, C, H, W] with 1 or 3 channels, "
                f"not {shape or type(images).__name__}."
            )
        minimum, maximum = float(images.min()), float(images.max())
        if not -1 - _RANGE_TOLERANCE <= minimum <= maximum <= 1 + _RANGE_TOLERANCE:
            raise InputError(f"The generator's output ranges from {minimum:.3g} to {maximum:.3g}, outside [-1, 1].")
        return images.float().numpy()

    def generate_calibration_feeds(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield batches of model inputs that cover every class. Their z differs from that of `compare_model`."""
        count, condition_name = len(self._conditions), self._source.input_condition.name
        for start in range(0, max(count, _MIN_CALIBRATION_IMAGE_COUNT), _REFERENCE_BATCH_SIZE):
            indices = np.arange(start, start + _REFERENCE_BATCH_SIZE)
            yield {"z": self._generate_z(indices + count), condition_name: self._conditions[indices % count]}

    def compare_model(self, executor: Executor, precision: str) -> Agreement:
        """Compare the model of `executor` with PyTorch on every class, in batches of several sizes.

        Raise CganError if a value differs by more than one grey level at fp32, or if a class's PSNR is below the
        minimum for a reduced `precision`.
        """
        count = len(self._conditions)
        boundaries = takewhile(lambda boundary: boundary < count, accumulate(cycle(_BATCH_SIZES)))
        batches = tqdm(np.split(np.arange(count), list(boundaries)), "Verifying", delay=5, leave=False, disable=None)
        max_errors, mean_squared_errors, differing_fractions = np.concatenate(
            [self._compute_errors(executor, indices) for indices in batches], axis=1
        )
        groups = self._conditions if self._source.classes else np.arange(count)
        group_errors = np.bincount(groups, mean_squared_errors) / np.bincount(groups)
        psnr = 10 * np.log10(255**2 / np.maximum(group_errors, 1e-10))
        if precision in _MIN_PSNR and not psnr.min() >= _MIN_PSNR[precision]:
            raise CganError(
                f"At {precision} the PSNR is {psnr.min():.1f} dB against PyTorch{self._describe_class(psnr.argmin())}"
                f", below the {_MIN_PSNR[precision]} dB required, so no file was written. Use --precision fp32."
            )
        if precision not in _MIN_PSNR and not max_errors.max() <= 1:
            raise CganError(
                f"The exported model differs from PyTorch by {max_errors.max():.3g} grey levels"
                f"{self._describe_class(groups[max_errors.argmax()])}, so no file was written. "
                "--target portable has smaller rounding errors than --target cpu."
            )
        return Agreement(
            images=count,
            max_error=float(max_errors.max()),
            share_differing=float(differing_fractions.mean()),
            psnr=float(psnr.min()),
        )

    def _describe_class(self, label: SupportsIndex) -> str:
        return f" on class {self._source.classes[label]!r}" if self._source.classes else ""

    def _compute_errors(self, executor: Executor, indices: np.ndarray) -> np.ndarray:
        """Return [3, images]: the maximum and mean squared error in grey levels, and the fraction that differs."""
        black_level, count = self.black_level, len(indices)
        expected = (self._run_generator(indices).clip(min=black_level) - black_level) * (2 / (1 - black_level)) - 1
        try:
            actual = executor.run_batch(self._generate_z(indices), self._conditions[indices])
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            raise CganError(
                f"The exported model fails on a batch of {count}, so no file was written: {get_first_line(error)}"
            ) from error
        pixel_errors = np.abs(to_pixels(actual).astype(np.float32) - to_pixels(expected)).reshape(count, -1)
        errors = pixel_errors if actual.dtype == np.uint8 else 127.5 * np.abs(actual - expected).reshape(count, -1)
        return np.stack([errors.max(axis=1), np.square(errors).mean(axis=1), (pixel_errors > 0).mean(axis=1)])


def verify_and_add_pixels(
    model: ModelFile, simulation: ModelFile | None, reference: TorchReference, on_gpu: bool, threads: int | None
) -> tuple[ModelFile, Agreement]:
    """Compare `model` with PyTorch, and return it with the reference pixels that a GPU is checked against at start-up.

    Unless `on_gpu` is set, `simulation` runs instead of an fp16 model.
    """
    threads, precision = resolve_threads(threads), model.metadata.precision
    if on_gpu:
        choose_device("cuda", model)
    executor = CudaExecutor(model, threads, verify=False) if on_gpu else CpuExecutor(simulation or model, threads)
    agreement = reference.compare_model(executor, precision)
    if precision in reference_pixels.MAX_RMS_ERROR:
        pixels = reference_pixels.ReferencePixels.record(model.metadata, executor.run_batch)
        model = model.add_entry(reference_pixels.ENTRY_KEY, pixels.to_dict())
    return model, replace(agreement, simulated=not on_gpu and simulation is not None)
