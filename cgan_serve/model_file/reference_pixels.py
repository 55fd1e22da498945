"""A few known outputs of a model, stored at export, with which a GPU is checked. docs/model-file.md has the format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from cgan_base.errors import CganError
from cgan_data.conditions import VectorCondition
from cgan_serve.model_file import noise
from cgan_serve.model_file.metadata import Metadata

ENTRY_KEY = "cgan.reference"
MAX_RMS_ERROR = {"fp32": 1.0, "fp16": 4.5}
"""Per image, in grey levels. 4.5 is a PSNR of 35 dB."""

_IMAGE_COUNT, _MAX_PIXEL_COUNT, _MAX_PATTERN_LENGTH = 4, 1024, 251


@dataclass(frozen=True, kw_only=True)
class ReferencePixels:
    """Image i has the noise of seed 0 and index i, at the model's default truncation."""

    patterns: np.ndarray
    """[images, length]. Row i is repeated to fill the condition of image i."""
    stride: int
    pixels: np.ndarray
    """[images, values]. Every `stride`-th value of each image, in the output's layout, in grey levels."""

    @classmethod
    def record(cls, metadata: Metadata, run_batch: Callable[..., np.ndarray]) -> "ReferencePixels":
        """`run_batch(z, conditions)` must be known to give the right images."""
        if condition := metadata.condition:
            patterns = condition.make_dummy_inputs(_IMAGE_COUNT).reshape(_IMAGE_COUNT, -1)
            if not isinstance(condition, VectorCondition):
                patterns = patterns[:, :: -(-patterns.shape[1] // _MAX_PATTERN_LENGTH)]
        else:
            patterns = np.linspace(0, len(metadata.classes) - 1, _IMAGE_COUNT).round().astype(np.int64)[:, None]
        # A stride that is coprime to the image's size visits every channel and column.
        size = math.prod(metadata.output.shape)
        stride = next(stride for stride in count(-(-size // _MAX_PIXEL_COUNT)) if math.gcd(stride, size) == 1)
        ranges, conditions = _make_inputs(metadata, patterns)
        levels = convert_to_grey_levels(run_batch(metadata.generate_z(ranges), conditions), stride)
        return cls(patterns=patterns, stride=stride, pixels=levels.round().astype(np.int64))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ReferencePixels":
        return cls(patterns=np.array(values["patterns"]), stride=values["stride"], pixels=np.array(values["pixels"]))

    def to_dict(self) -> dict[str, Any]:
        return {"patterns": self.patterns.tolist(), "stride": self.stride, "pixels": self.pixels.tolist()}

    def make_inputs(self, metadata: Metadata) -> tuple[list[noise.NoiseRange], np.ndarray]:
        return _make_inputs(metadata, self.patterns)

    def verify(self, images: np.ndarray, indices: np.ndarray, precision: str) -> None:
        """Raise unless each of `images` matches the reference image at the same position of `indices`."""
        errors = convert_to_grey_levels(images, self.stride) - self.pixels[indices].astype(np.float32)
        rms_error, limit = np.sqrt(np.square(errors).mean(axis=1).max()), MAX_RMS_ERROR[precision]
        if not rms_error <= limit:
            raise CganError(
                f"in a batch of {len(images):,}, an image differs from the model's reference pixels by "
                f"{rms_error:.3g} grey levels (root mean square), where {precision} allows {limit:g}"
            )


def _make_inputs(metadata: Metadata, patterns: np.ndarray) -> tuple[list[noise.NoiseRange], np.ndarray]:
    condition = metadata.input_condition
    conditions = np.stack([np.resize(pattern, condition.shape) for pattern in patterns]).astype(condition.dtype)
    return [noise.NoiseRange(0, 0, len(patterns), metadata.noise.truncation)], conditions


def convert_to_grey_levels(images: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return every `stride`-th value of each uint8 or float32 image, as float32 [N, values] from 0 to 255."""
    values = images.reshape(len(images), -1)[:, ::stride].astype(np.float32)
    return values if images.dtype == np.uint8 else (values + 1) * 127.5
