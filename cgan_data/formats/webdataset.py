"""WebDataset: tar files in which each sample is an image and a `.cls` file with its label, with the same stem."""

import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from io import RawIOBase
from itertools import groupby, islice
from pathlib import Path
from typing import IO, cast

from cgan_base.errors import InputError, get_first_line
from cgan_data.formats.common import extract
from cgan_data.formats.common.partition import Shard, build_raw_dataset, parse_text_labels
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import SYNTHETIC, Chunk, Layout
from cgan_data.images.encoding import format_file_stem
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.structure.file_tree import FileTree, is_system_file
from cgan_data.structure.file_types import IMAGE_SUFFIXES, TAR_SUFFIXES
from cgan_data.structure.split_names import Split
from cgan_data.structure.splits import assign_shard_splits

NAME = "{split}-{part:05}.tar"
ENCODED = True

_PROBE_MEMBER_COUNT, _MAX_MEMBER_BYTES = 8, 2**30
_CHECKSUM_FIELD = slice(148, 154)


def find_files(tree: FileTree) -> list[str]:
    """Return every tar file if one has labels: a test shard may have none."""
    paths = tree.find_files(TAR_SUFFIXES)
    return paths if any(_has_labels(tree.root / path) for path in paths) else []


def _has_labels(file: Path) -> bool:
    with suppress(InputError):
        return any(name.endswith(".cls") for name, _ in islice(_read_members(file), _PROBE_MEMBER_COUNT))
    return False


def read(tree: FileTree, paths: Sequence[str]) -> RawDataset:
    splits = assign_shard_splits(tree, paths)
    annotations = {path: [sample[1:] for sample in _read_samples(tree.root / path, splits[path])] for path in paths}
    texts = {path: [label for label, _ in annotations[path]] for path in paths}
    text_paths = [path for path in paths for _ in texts[path]]
    labels = iter(parse_text_labels(tree, [text for path in paths for text in texts[path]], text_paths.__getitem__))

    def make_shard(path: str) -> Shard:
        count, split = len(texts[path]), splits[path]
        image_files = ImageFiles(lambda: (sample[0] for sample in _read_samples(tree.root / path, split)))
        shard_labels, is_synthetic = list(islice(labels, count)), [mark for _, mark in annotations[path]]
        return Shard(image_files, shard_labels, [split] * count, lambda index: f"{path}, sample {index}", is_synthetic)

    return build_raw_dataset(tree, list(map(make_shard, paths)))


def _read_members(file: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(file, "r|*") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # The list would grow with the file.
                if member.isfile() and not any(is_system_file(part, hidden=False) for part in member.name.split("/")):
                    if member.size > _MAX_MEMBER_BYTES:
                        raise InputError(f"{file} has a member of over 1 GiB: {member.name!r}.")
                    yield member.name, cast(IO[bytes], tar.extractfile(member)).read()
    except extract.ARCHIVE_ERRORS as error:
        raise InputError(f"{file} is not a readable tar file: {get_first_line(error)}.") from None


def _read_samples(file: Path, split: Split) -> Iterator[tuple[ImageFile, str | None, bool]]:
    """Yield each sample's image and label, and whether it is marked as synthetic.

    A sample is a run of consecutive members whose names are equal up to the first dot after the last slash.
    """
    for key, group in groupby(_read_members(file), lambda member: re.sub(r"\.[^/]*$", "", member[0])):
        members = list(group)
        images = [
            ImageFile(f"{file}, {name}", content) for name, content in members if name.lower().endswith(IMAGE_SUFFIXES)
        ]
        labels = [content.decode(errors="replace").strip() for name, content in members if name.endswith(".cls")]
        if images or labels:
            if len(images) != 1 or len(labels) > 1 or (not labels and split <= Split.TRAIN):
                raise InputError(f"{file}: the sample {key!r} needs one image and one .cls file, next to each other.")
            is_synthetic = any(_has_synthetic_mark(content) for name, content in members if name.endswith(".json"))
            yield images[0], next(iter(labels), None), is_synthetic


def _has_synthetic_mark(content: bytes) -> bool:
    with suppress(KeyError, RecursionError, TypeError, ValueError):
        return SYNTHETIC.encode() in content and json.loads(content)[SYNTHETIC] is True
    return False


def write(file: RawIOBase, chunks: Iterable[Chunk], layout: Layout) -> None:
    """`TarFile` would keep every member in a list, and build a header more slowly than a small image is generated."""
    condition_suffix = f".{layout.condition.name}{layout.condition.suffix}" if layout.condition else ".cls"
    for chunk in chunks:
        buffers, condition_files = [], chunk.condition_files or [b"%d" % label for label in chunk.conditions.tolist()]
        files_by_suffix = {layout.suffix: chunk.files, condition_suffix: condition_files}
        if fields := chunk.extra_fields:
            rows = zip(*(values.tolist() for values in fields.values()), strict=True)
            files_by_suffix[".json"] = [json.dumps(dict(zip(fields, row, strict=True))).encode() for row in rows]
        for row, index in enumerate(chunk.indices.tolist()):
            stem = format_file_stem(index).encode()
            for suffix, files in files_by_suffix.items():
                content = files[row]
                before_checksum, checksum, after_checksum = _make_header(len(stem), suffix, len(content))
                padding = bytes(-len(content) % tarfile.BLOCKSIZE)
                buffers += [stem, before_checksum, b"%06o" % (checksum + sum(stem)), after_checksum, content, padding]
        file.write(b"".join(buffers))
    file.write(bytes(2 * tarfile.BLOCKSIZE))


@lru_cache(1024)
def _make_header(stem_length: int, suffix: str, size: int) -> tuple[bytes, int, bytes]:
    """Return the part of a tar header that does not depend on the stem, with which the header starts.

    The result is the bytes before the checksum field, the checksum without the stem, and the bytes after the field.
    The checksum is a sum of bytes, so the caller adds the stem's bytes to it.
    """
    member = tarfile.TarInfo("0" * stem_length + suffix)
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    checksum = int(header[_CHECKSUM_FIELD], 8) - sum(header[:stem_length])
    return header[stem_length : _CHECKSUM_FIELD.start], checksum, header[_CHECKSUM_FIELD.stop :]
