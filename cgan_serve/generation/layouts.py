"""The file layout of each dataset format: which files a part has, and what the manifest says about them."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from cgan_base.errors import InputError, make_unknown_choice_error
from cgan_data.classes import make_directory_names
from cgan_data.conditions import Condition
from cgan_data.formats.directories import SYNTHETIC_INFIX, get_image_path
from cgan_data.images.encoding import ENCODINGS
from cgan_data.loading.readers import ARCHIVES
from cgan_serve.generation.interleave import ImageOrder

_LABEL_CACHE_SIZE, _LABEL_CACHE_BLOCKS = 2**16, 4
_INDEX_PATTERN = re.compile(r"/([0-9]{9})\.")


@dataclass(frozen=True, kw_only=True)
class FileLayout(ABC):
    """The fields are those of `GenerationSpec` that file names depend on."""

    format: str
    image_format: str | None
    classes: tuple[str, ...]
    order: ImageOrder
    train_part_count: int
    test_part_count: int
    has_probabilities: bool
    condition: Condition | None
    stored_directories: tuple[str, ...] | None

    default_part_size: ClassVar[int]
    default_part_bytes: ClassVar[int]
    """The default limits on a part's images and pixel bytes. An interrupted run loses its unfinished parts."""
    supports_object_store: ClassVar[bool]

    @cached_property
    def image_suffix(self) -> str:
        return ENCODINGS[self.image_format].suffix if self.image_format else ""

    @property
    def files_per_image(self) -> int:
        return 2 if self.condition or self.has_probabilities else 1

    @property
    @abstractmethod
    def directories(self) -> list[str]:
        """All directories of the dataset, each after its parent."""

    @abstractmethod
    def list_files(self, part: int, rows: range) -> list[str]:
        """Return the files of `part`, which has these `rows`, in row order."""

    @abstractmethod
    def contains_file(self, name: str) -> bool: ...

    @property
    @abstractmethod
    def manifest_version(self) -> int:
        """The lowest manifest format that can describe these files."""

    def get_manifest_fields(self) -> dict[str, Any]:
        """Return the format's additional top-level keys of the manifest."""
        return {}

    def get_part_fields(self, part: int) -> dict[str, Any]:
        """Return the format's additional keys for the entry of `part` in the manifest's `checksums`."""
        return {}


class DirectoryLayout(FileLayout):
    """One file per image in a directory per class, or in an image directory beside a directory of the inputs.

    With real images, each split has its own class directories, and the file name marks a synthetic image.
    """

    default_part_size, default_part_bytes, supports_object_store, manifest_version = 10_000, 32 * 2**20, False, 3

    @cached_property
    def directories(self) -> list[str]:
        if not self.order.real_counts:
            return self._class_directories
        splits = ["train", "test"] if self.test_part_count else ["train"]
        return splits + [f"{split}/{name}" for split in splits for name in self._class_directories]

    @cached_property
    def _class_directories(self) -> list[str]:
        """A class without images has a directory too, so that readers assign the model's labels."""
        if self.condition:
            return list(reversed(self.condition.directory_names))
        return list(self.stored_directories or make_directory_names(self.classes))

    def list_image_files(self, index: int, label: int) -> list[str]:
        """Return the file of the image at `index`, followed by that of its input or its probabilities, if any."""
        directory, infix = self._class_directories[label], ""
        if self.order.real_counts:
            directory = f"{'train' if index < self.order.train_count else 'test'}/{directory}"
            infix = SYNTHETIC_INFIX if index < self.order.synthetic_count else ""
        names = [get_image_path(directory, index, infix + self.image_suffix)]
        if self.condition:
            names.append(get_image_path(self._class_directories[1], index, self.condition.suffix))
        elif self.has_probabilities:
            names.append(get_image_path(directory, index, f"{infix}.npy"))
        return names

    def list_files(self, part: int, rows: range) -> list[str]:
        indices = self.order.get_indices(rows)
        labels = self.order.get_labels(indices)
        return list(chain.from_iterable(map(self.list_image_files, indices.tolist(), labels.tolist())))

    def contains_file(self, name: str) -> bool:
        """Caches a few blocks of labels, so calls in row order are fast."""
        if not (match := _INDEX_PATTERN.search(name)) or (index := int(match[1])) >= self.order.image_count:
            return False
        start = index - index % _LABEL_CACHE_SIZE
        if start not in self._label_cache:
            stop = min(start + _LABEL_CACHE_SIZE, self.order.image_count)
            if len(self._label_cache) == _LABEL_CACHE_BLOCKS:
                self._label_cache.clear()
            self._label_cache[start] = self.order.get_labels(np.arange(start, stop))
        return name in self.list_image_files(index, self._label_cache[start][index - start])

    def get_manifest_fields(self) -> dict[str, Any]:
        return {"folders": self._class_directories}

    @cached_property
    def _label_cache(self) -> dict[int, np.ndarray]:
        return {}


class ArchiveLayout(FileLayout):
    """One Parquet, tar or npz file per part. Parts are larger, because readers are faster with few files."""

    default_part_size, default_part_bytes, supports_object_store = 100_000, 256 * 2**20, True

    @property
    def directories(self) -> list[str]:
        directory = self._get_archive_name(0).rpartition("/")[0]
        return [directory] if directory else []

    def list_files(self, part: int, rows: range) -> list[str]:
        return [self._get_archive_name(part)]

    def contains_file(self, name: str) -> bool:
        return name in self._archive_names

    @property
    def manifest_version(self) -> int:
        return 2 if self.condition else 1

    def get_part_fields(self, part: int) -> dict[str, Any]:
        return {"file": self._get_archive_name(part)}

    def _get_archive_name(self, part: int) -> str:
        template = ARCHIVES[self.format].NAME
        if part < self.train_part_count:
            return template.format(split="train", part=part, parts=self.train_part_count)
        return template.format(split="test", part=part - self.train_part_count, parts=self.test_part_count)

    @cached_property
    def _archive_names(self) -> frozenset[str]:
        return frozenset(map(self._get_archive_name, range(self.train_part_count + self.test_part_count)))


LAYOUTS: dict[str, type[FileLayout]] = {"folder": DirectoryLayout, **dict.fromkeys(ARCHIVES, ArchiveLayout)}


def stores_encoded_images(data_format: str) -> bool:
    """Return whether the format stores PNG, JPEG or WebP files, as opposed to raw pixels."""
    return data_format not in ARCHIVES or ARCHIVES[data_format].ENCODED


def validate_formats(data_format: str, image_format: str | None) -> None:
    if data_format not in LAYOUTS:
        raise make_unknown_choice_error("format", data_format, LAYOUTS)
    if not stores_encoded_images(data_format):
        if image_format is not None:
            raise InputError(f"The format {data_format} stores raw pixels. Remove image_format (--image-format).")
    elif image_format not in ENCODINGS:
        raise make_unknown_choice_error("image format", image_format, ENCODINGS)
