"""Applies a function to image files in worker processes, in order and with bounded memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from cgan_base.errors import get_first_line
from cgan_data.images import decoding
from cgan_data.images.image_file import ImageFile, ImageFiles

Result = TypeVar("Result")

_CHUNK_BYTES, _CHUNK_FILES = 4 * 2**20, 500
_MAX_SERIAL_BYTES, _MAX_SERIAL_FILES = 20 * 2**20, 3000  # Below both, starting the workers takes longer than decoding.


def map_image_files(
    function: Callable[[ImageFile], Result], image_files: ImageFiles, count: int, threads: int
) -> Iterator[Result | str]:
    """Yield the result of `function` for each of the `count` files, or the name and the error of a corrupt file."""
    from joblib import Parallel, delayed

    chunks = _split_into_chunks(image_files)
    first_chunk, first_bytes = next(chunks, ([], 0))
    is_serial = count <= _MAX_SERIAL_FILES and first_bytes * count <= _MAX_SERIAL_BYTES * len(first_chunk)
    jobs = (delayed(_process_chunk)(function, chunk) for chunk, _ in chain([(first_chunk, 0)], chunks))
    return chain.from_iterable(
        Parallel(1 if is_serial else threads, return_as="generator", batch_size=1, max_nbytes=None)(jobs)
    )


def _split_into_chunks(image_files: ImageFiles) -> Iterator[tuple[list[ImageFile], int]]:
    chunk, byte_count = [], 0
    for image_file in image_files:
        chunk.append(image_file)
        with suppress(OSError, ValueError):  # Decoding reports the error.
            byte_count += os.stat(image_file.name).st_size if image_file.content is None else len(image_file.content)  # noqa: PTH116
        if byte_count >= _CHUNK_BYTES or len(chunk) == _CHUNK_FILES:
            yield chunk, byte_count
            chunk, byte_count = [], 0
    if chunk:
        yield chunk, byte_count


def _process_chunk(function: Callable[[ImageFile], Result], chunk: list[ImageFile]) -> list[Result | str]:
    results: list[Result | str] = []
    for image_file in chunk:
        try:
            results.append(function(image_file))
        except decoding.DECODE_ERRORS as error:
            reason = getattr(error, "strerror", None) or get_first_line(error).split(" <_io")[0].removesuffix(
                f" {image_file.name!r}"
            )
            results.append(f"{image_file.name} ({reason})")
    return results
