"""Encodes the sampling API's responses."""

import math
import zipfile
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from pydantic_core import to_json

from cgan_data.formats.directories import get_image_path
from cgan_data.formats.npz import build_condition_arrays
from cgan_data.images.encoding import encode_jpeg, encode_png
from cgan_data.images.transforms import to_pixels
from cgan_serve.http.registry import LoadedModel
from cgan_serve.http.routing.endpoint import BINARY, JSON
from cgan_serve.request import ImageRequest

_MAX_CYCLE_COLUMNS = 32
_FILE_OVERHEAD_BYTES = 1024  # The headers and names of one image file.


class Images(BaseModel):
    model: str
    sha256: str
    seed: int
    start: int
    truncation: float | None
    labels: list[int] = Field(description="Empty for a model without classes.")
    classes: list[str] = Field(description="Each image's class name.")
    images: list[str] = Field(description="PNG files in base64.")


@dataclass(frozen=True)
class ResponseSpec:
    """Everything that determines a response, apart from the images and the format."""

    loaded_model: LoadedModel
    request: ImageRequest
    cycle_length: int
    """The period, in images, with which the conditions repeat."""

    def encode_json(self, images: list[str]) -> bytes:
        """Return the `Images` document. `images` has the base64 content or the file name of each image."""
        request, model = self.request, self.loaded_model.sampler.model
        labels = [] if model.metadata.condition else request.conditions.tolist()
        document = Images.model_construct(
            model=self.loaded_model.name,
            sha256=model.sha256,
            seed=request.seed,
            start=request.indices[0],
            truncation=request.truncation,
            labels=labels,
            classes=[model.metadata.classes[label] for label in labels],
            images=images,
        )
        return to_json(document)

    @property
    def column_count(self) -> int:
        """The width of a nearly square grid that is full if possible. With a short cycle, a column has one class."""
        count = len(self.request.conditions)
        step = self.cycle_length if self.cycle_length <= _MAX_CYCLE_COLUMNS else 1
        min_width = step * math.ceil(math.sqrt(count) / step)
        divisors = (width for width in range(min_width, 2 * min_width, step) if count % width == 0)
        return min(count, next(divisors, min_width))


def _build_grid(spec: ResponseSpec, images: np.ndarray) -> np.ndarray:
    pixels = to_pixels(images)
    count, height, width, channels = pixels.shape
    if count == 1:
        return pixels[0]
    column_count = spec.column_count
    grid = np.full((-(-count // column_count), height, column_count, width, channels), 255, np.uint8)
    grid[np.arange(count) // column_count, :, np.arange(count) % column_count] = pixels
    return grid.reshape(-1, column_count * width, channels)


def _write_to_bytes(write: Callable[[BytesIO], Any]) -> bytes:
    buffer = BytesIO()
    write(buffer)
    return buffer.getvalue()


def _encode_npz(spec: ResponseSpec, images: np.ndarray) -> bytes:
    metadata = spec.loaded_model.sampler.metadata
    condition_arrays: dict[str, Any] = build_condition_arrays(
        spec.request.conditions, metadata.classes, metadata.condition
    )
    return _write_to_bytes(lambda file: np.savez(file, images=images, **condition_arrays))


def _encode_zip(spec: ResponseSpec, images: np.ndarray) -> bytes:
    request, condition = spec.request, spec.loaded_model.sampler.metadata.condition
    if condition:
        condition_directory, image_directory = condition.directory_names
        directories = [image_directory] * len(images)
    else:
        directories = [spec.loaded_model.class_directory_names[label] for label in request.conditions.tolist()]
    names = [
        get_image_path(directory, index, ".png") for index, directory in enumerate(directories, request.indices[0])
    ]
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_create_zip_member("sample.json"), spec.encode_json(names))
        for name, image in zip(names, images, strict=True):
            archive.writestr(_create_zip_member(name), encode_png(to_pixels(image[None])[0]))
        if condition:
            for index, item in enumerate(request.conditions, request.indices[0]):
                name = get_image_path(condition_directory, index, condition.suffix)
                archive.writestr(_create_zip_member(name), condition.encode(item))
    return buffer.getvalue()


def _create_zip_member(name: str) -> zipfile.ZipInfo:
    """The member has no timestamp, so that responses are reproducible, and has the file mode 644."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16
    return member


def _encode_json(spec: ResponseSpec, images: np.ndarray) -> bytes:
    return spec.encode_json([b64encode(encode_png(to_pixels(image[None])[0])).decode() for image in images])


@dataclass(frozen=True)
class ResponseFormat:
    media_type: str
    encode: Callable[[ResponseSpec, np.ndarray], bytes]
    has_labels: bool
    """Whether the body contains the labels. If not, only the Cgan-Labels header does."""
    image_size_factor: float = 1
    """The ratio of encoded to raw image bytes."""
    overhead_bytes: int = 0
    """Additional bytes per image."""
    condition_size_factor: int = 0
    """The ratio of encoded to raw condition bytes."""

    def estimate_max_bytes(self, spec: ResponseSpec) -> int:
        """Return an approximate upper bound on the size of the response."""
        conditions, output = spec.request.conditions, spec.loaded_model.sampler.metadata.output
        image_bytes = int(len(conditions) * (output.bytes * self.image_size_factor + self.overhead_bytes))
        return image_bytes + self.condition_size_factor * conditions.nbytes


FORMATS = {
    "png": ResponseFormat("image/png", lambda spec, images: encode_png(_build_grid(spec, images)), False),
    "jpeg": ResponseFormat("image/jpeg", lambda spec, images: encode_jpeg(_build_grid(spec, images)), False),
    "npy": ResponseFormat(BINARY, lambda _, images: _write_to_bytes(lambda file: np.save(file, images)), False),
    "npz": ResponseFormat(BINARY, _encode_npz, True, condition_size_factor=1),
    "zip": ResponseFormat(
        "application/zip", _encode_zip, True, overhead_bytes=_FILE_OVERHEAD_BYTES, condition_size_factor=6
    ),
    "json": ResponseFormat(JSON, _encode_json, True, image_size_factor=4 / 3, overhead_bytes=_FILE_OVERHEAD_BYTES),
}
