"""The settings that determine a dataset's content, and its division into parts and shards."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from cgan_base.errors import InputError
from cgan_base.validation import validate_int
from cgan_data.classes import resolve_class_names
from cgan_data.formats.common.writer import PROBABILITIES, SYNTHETIC
from cgan_data.images.transforms import Shape
from cgan_serve.generation.counts import MAX_IMAGES
from cgan_serve.generation.interleave import ImageOrder
from cgan_serve.generation.layouts import LAYOUTS, FileLayout, validate_formats
from cgan_serve.generation.sources.classifier import validate_min_confidence
from cgan_serve.generation.sources.inputs import InputsFingerprint
from cgan_serve.generation.sources.real_images import RealImagesFingerprint
from cgan_serve.model_file.noise import validate_truncation

MAX_PARTS = 100_000
MAX_PART_SIZE = 10**7

_UNSAFE_DIRECTORY_PATTERN = re.compile(r"[/\\:\0]|^\.|^$")


@dataclass(frozen=True, kw_only=True)
class GenerationSpec:
    """The field names are manifest keys. They and their order determine `key`, so a change would break resumption."""

    model_sha256: str
    shape: Shape
    classes: tuple[str, ...]
    counts: tuple[int, ...]
    """The number of synthetic images per label."""
    seed: int
    truncation: float | None
    format: str
    image_format: str | None
    """None if the format stores raw pixels."""
    shards: int
    parts: int
    """The number of parts. A part is a range of consecutive rows: one archive, or that many image files."""
    inputs: InputsFingerprint | None = None
    """If set, `classes` is empty and `counts` has one entry."""
    real: RealImagesFingerprint | None = None
    test_parts: int = 0
    """The number of parts of the test split. They are the last of `parts`."""
    classifier_sha256: str | None = None
    min_confidence: float | None = None
    stored_directories: tuple[str, ...] | None = field(default=None, compare=False)
    """The class directories that a manifest lists. A stored dataset keeps them if the naming rule changes."""

    def __post_init__(self) -> None:
        """Validate the fields, because a spec may come from a file and file names are derived from it."""
        validate_formats(self.format, self.image_format)
        if (1 if self.inputs else len(resolve_class_names(self.classes))) != len(self.counts):
            raise InputError("counts must have one entry per class.")
        validate_int("The number of images", sum(validate_int("A count", n, 0) for n in self.counts), 1, MAX_IMAGES)
        validate_int("seed", self.seed, 0, 2**64 - 1)
        validate_truncation(self.truncation)
        validate_min_confidence(self.min_confidence)
        for counts in (self.real.train_counts, self.real.test_counts) if self.real else ():
            if len([validate_int("A count", n, 0) for n in counts]) != len(self.classes):
                raise InputError("The counts of the real images must have one entry per class.")
        validate_int("The number of images", self.image_count, 1, MAX_IMAGES)
        test_count = self.image_count - self.order.train_count
        validate_int("The number of parts", self.parts, 1, MAX_PARTS)
        validate_int("The number of test parts", self.test_parts, min(test_count, 1), test_count)
        validate_int("The number of training parts", self._train_part_count, 1, self.order.train_count)
        validate_int("The number of shards", self.shards, 1, self._train_part_count)
        if (names := self.stored_directories) is not None and (
            not len(set(names)) == len(names) == len(self.classes) or any(map(_UNSAFE_DIRECTORY_PATTERN.search, names))
        ):
            raise InputError("folders must have one distinct directory name per class.")

    @classmethod
    def _get_required_keys(cls) -> list[str]:
        return [spec_field.name for spec_field in fields(cls) if spec_field.default is MISSING]

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._get_required_keys()}
        if self.inputs:
            values["inputs"] = self.inputs.to_dict()
        if self.real:
            values |= {"real": asdict(self.real), "test_parts": self.test_parts}
        if self.classifier_sha256:
            values |= {"classifier_sha256": self.classifier_sha256, "min_confidence": self.min_confidence}
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "GenerationSpec":
        arguments = {name: values[name] for name in cls._get_required_keys()}
        arguments.update({name: tuple(arguments[name]) for name in ("shape", "classes", "counts")})
        if "inputs" in values:
            return cls(**arguments, inputs=InputsFingerprint.from_dict(values["inputs"]))
        if "real" in values:
            arguments |= {"real": RealImagesFingerprint.from_dict(values["real"]), "test_parts": values["test_parts"]}
        if "classifier_sha256" in values:
            arguments |= {name: values[name] for name in ("classifier_sha256", "min_confidence")}
        return cls(**arguments, stored_directories=tuple(values["folders"]) if "folders" in values else None)

    @cached_property
    def key(self) -> str:
        """The hash in the names of this spec's state files."""
        return hashlib.sha256(json.dumps(self.to_dict()).encode()).hexdigest()[:16]

    def list_differences(self, other: "GenerationSpec") -> list[str]:
        """Return the names of the fields that differ."""
        names = (spec_field.name for spec_field in fields(self) if spec_field.compare)
        return [name for name in names if getattr(self, name) != getattr(other, name)]

    @cached_property
    def order(self) -> ImageOrder:
        return ImageOrder(self.counts, *((self.real.train_counts, self.real.test_counts) if self.real else ()))

    @property
    def image_count(self) -> int:
        """The number of images in both splits, real and synthetic."""
        return self.order.image_count

    @property
    def extra_fields(self) -> list[str]:
        """The fields that each image has in addition to its condition."""
        return [SYNTHETIC] * bool(self.real) + [PROBABILITIES] * bool(self.classifier_sha256)

    @property
    def _train_part_count(self) -> int:
        return self.parts - self.test_parts

    def get_part_rows(self, part: int) -> range:
        if part < self._train_part_count:
            return _divide_range(range(self.order.train_count), part, self._train_part_count)
        test_rows = range(self.order.train_count, self.image_count)
        return _divide_range(test_rows, part - self._train_part_count, self.test_parts)

    def get_shard_parts(self, shard: int) -> list[int]:
        """Each split is divided separately, because a test part costs much less than a training part."""
        splits = range(self._train_part_count), range(self._train_part_count, self.parts)
        return [part for parts in splits for part in _divide_range(parts, shard, self.shards)]

    def get_conditions(self, indices: np.ndarray, inputs: np.ndarray | None) -> np.ndarray:
        """Return the labels of the images at `indices`, or their rows of `inputs`."""
        return self.order.get_labels(indices) if inputs is None else inputs[indices % len(inputs)]

    @cached_property
    def layout(self) -> FileLayout:
        return LAYOUTS[self.format](
            format=self.format,
            image_format=self.image_format,
            classes=self.classes,
            order=self.order,
            train_part_count=self._train_part_count,
            test_part_count=self.test_parts,
            has_probabilities=bool(self.classifier_sha256),
            condition=self.inputs.condition if self.inputs else None,
            stored_directories=self.stored_directories,
        )

    def list_part_files(self, part: int) -> list[str]:
        return self.layout.list_files(part, self.get_part_rows(part))

    def iterate_files(self) -> Iterator[str]:
        for part in range(self.parts):
            yield from self.list_part_files(part)


def _divide_range(values: range, index: int, count: int) -> range:
    """Return the range `index` of the `count` nearly equal ranges that `values` consists of."""
    return values[len(values) * index // count : len(values) * (index + 1) // count]


def count_parts(image_count: int, image_bytes: int, data_format: str, shard_count: int, part_size: int | None) -> int:
    """Return a multiple of `shard_count`, or `image_count` if that is smaller."""
    if shard_count > image_count:
        raise InputError(f"{image_count:,} images cannot be divided among {shard_count:,} shards.")
    if part_size is None:
        layout = LAYOUTS[data_format]
        default_size = min(layout.default_part_size, layout.default_part_bytes // image_bytes)
        part_size = max(default_size, -(-image_count // (MAX_PARTS // shard_count)))
    parts_per_shard = -(-image_count // (shard_count * validate_int("part_size", part_size, 1, MAX_PART_SIZE)))
    if (part_count := min(shard_count * parts_per_shard, image_count)) > MAX_PARTS:
        raise InputError(
            f"part_size={part_size} (--part-size) gives {part_count:,} parts, but the limit is {MAX_PARTS:,}. "
            "Choose a larger part size."
        )
    return part_count
