"""One writer per file layout. A writer stores the chunks of a part and returns the part's checksum."""

import hashlib
import io
import operator
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from cgan_data.formats.common.writer import PROBABILITIES, Chunk, Layout
from cgan_data.loading.readers import ARCHIVES
from cgan_serve.generation.layouts import ArchiveLayout, DirectoryLayout, FileLayout
from cgan_serve.generation.manifest import PartChecksum
from cgan_serve.generation.output.backups import back_up_file
from cgan_serve.generation.output.stores import LocalStore
from cgan_serve.generation.output.transaction import OutputTransaction

_MAX_MEAN_PIXEL_DIFFERENCE = 2
_MAX_PROBABILITY_DIFFERENCE = 0.05


class PartWriter(ABC):
    """A writer keeps a file that a concurrent run has finished, so that the checksum from that run stays valid."""

    validates_existing_files: ClassVar[bool]
    """Whether it compares such a file with the generated content, and backs up and replaces a corrupt one."""

    def __init__(self, output: OutputTransaction) -> None:
        self._output = output

    def process_chunk(self, chunk: Chunk) -> Chunk:
        """Do the work that needs no ordering. Worker threads call this concurrently, before `write_part`."""
        return chunk

    @abstractmethod
    def write_part(self, part: int, chunks: Iterator[Chunk]) -> PartChecksum:
        """Consume `chunks` in row order, and return once the part's files are flushed to disk."""


class DirectoryWriter(PartWriter):
    validates_existing_files = True

    def process_chunk(self, chunk: Chunk) -> Chunk:
        """Write the files of `chunk`, and return it with the stored contents of all of them in `files`."""
        output, store, layout = self._output, self._output.store, self._output.spec.layout
        assert isinstance(store, LocalStore) and isinstance(layout, DirectoryLayout)
        columns: list[tuple[list[bytes], Callable[[bytes, bytes], bool]]] = [(chunk.files, _is_same_image)]
        if layout.condition:
            columns.append((chunk.condition_files, operator.eq))
        elif layout.has_probabilities:
            columns.append((list(map(_encode_array, chunk.extra_fields[PROBABILITIES])), _has_same_probabilities))
        labels, stored_files = [0] * len(chunk.files) if layout.condition else chunk.conditions.tolist(), []
        with output.reserve_temp_name() as temp_name:
            for row, (index, label) in enumerate(zip(chunk.indices.tolist(), labels, strict=True)):
                names = enumerate(layout.list_image_files(index, label), (chunk.start + row) * len(columns))
                for (file_number, final_name), (files, is_equivalent) in zip(names, columns, strict=True):
                    name = output.get_write_name(file_number, final_name)
                    stored = store.write_if_absent(name, files[row], temp_name)
                    if stored != files[row] and not is_equivalent(stored, files[row]):
                        back_up_file(output, name)
                        store.delete(name)
                        stored = store.write_if_absent(name, files[row], temp_name)
                    stored_files.append(stored)
        return replace(chunk, files=stored_files, condition_files=[])

    def write_part(self, part: int, chunks: Iterator[Chunk]) -> PartChecksum:
        hasher, file_checksums = _HashingWriter(len), list[int]()
        for chunk in chunks:
            hasher.write(b"".join(chunk.files))
            file_checksums += map(zlib.crc32, chunk.files)
        names = self._output.list_write_names(part)
        self._output.store.sync([*names, *{name.rpartition("/")[0] for name in names}])
        return hasher.checksum.add_file_checksums(file_checksums)


class ArchiveWriter(PartWriter):
    validates_existing_files = False

    def write_part(self, part: int, chunks: Iterator[Chunk]) -> PartChecksum:
        output, store, spec = self._output, self._output.store, self._output.spec
        (name,) = output.list_write_names(part)
        schema = Layout(
            count=len(spec.get_part_rows(part)),
            shape=spec.shape,
            classes=spec.classes,
            condition=spec.layout.condition,
            suffix=spec.layout.image_suffix,
            extra_fields=spec.extra_fields,
        )
        with output.reserve_temp_name() as temp_name:
            with store.create(temp_name) as file:
                hasher = _HashingWriter(file.write)
                ARCHIVES[spec.format].write(hasher, chunks, schema)
            if store.get_size(name):
                checksum = output.compute_checksum([name])
            else:
                store.move(temp_name, name)
                checksum = hasher.checksum
        store.sync([name.rpartition("/")[0]])
        return checksum


_WRITERS: dict[type[FileLayout], type[PartWriter]] = {DirectoryLayout: DirectoryWriter, ArchiveLayout: ArchiveWriter}


def create_writer(output: OutputTransaction) -> PartWriter:
    return _WRITERS[type(output.spec.layout)](output)


def _is_same_image(stored: bytes, generated: bytes) -> bool:
    """Return True for the same image from other hardware, and False for a truncated or replaced file."""
    try:
        with Image.open(io.BytesIO(stored)) as actual, Image.open(io.BytesIO(generated)) as expected:
            if (actual.format, actual.mode, actual.size) != (expected.format, expected.mode, expected.size):
                return False
            return np.abs(np.asarray(actual, np.int16) - np.asarray(expected)).mean() <= _MAX_MEAN_PIXEL_DIFFERENCE
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _encode_array(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _has_same_probabilities(stored: bytes, generated: bytes) -> bool:
    """Like `_is_same_image`, for two .npy files."""
    expected = np.load(io.BytesIO(generated))
    if len(stored) != len(generated) or not stored.startswith(generated[: -expected.nbytes]):
        return False
    return np.allclose(np.load(io.BytesIO(stored)), expected, rtol=0, atol=_MAX_PROBABILITY_DIFFERENCE)


class _HashingWriter(io.RawIOBase):
    """Passes the data to `write`, and computes its size and SHA-256."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write, self._digest, self._size = write, hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data)
        self._digest.update(data)
        self._size += (size := memoryview(data).nbytes)
        return size

    def tell(self) -> int:
        return self._size

    @property
    def checksum(self) -> PartChecksum:
        return PartChecksum(bytes=self._size, sha256=self._digest.hexdigest())
