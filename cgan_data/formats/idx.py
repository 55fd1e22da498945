"""A directory of IDX files, the format of MNIST and Fashion-MNIST, optionally gzipped."""

import gzip
import posixpath
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.formats.common.partition import build_raw_dataset, make_array_shard
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.split_names import Split

_FILE_NAME = re.compile(r"(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
_UINT8_MAGIC = b"\x00\x00\x08"


def find_files(tree: FileTree) -> list[str]:
    return [] if tree.is_single_file else [path for path in tree.paths if _FILE_NAME.fullmatch(path.rpartition("/")[2])]


def read(tree: FileTree, paths: Sequence[str]) -> RawDataset:
    """A file may be present both gzipped and extracted, or inside a directory of its own name."""
    matches = {path: match for path in paths if (match := _FILE_NAME.fullmatch(path.rpartition("/")[2]))}
    prefixes = {
        posixpath.join(*("" if _FILE_NAME.fullmatch(name) else name for name in path.split("/")), match[1])
        for path, match in matches.items()
    }
    if len(prefixes) > 1:
        raise InputError(
            f"{tree.root} contains several IDX datasets ({format_list(sorted(prefixes))}). Give a directory with one."
        )
    files = {(match[2].lower() == "train", match[3].lower()): path for path, match in matches.items()}
    if (True, "images") not in files or (True, "labels") not in files:
        raise InputError(f"{tree.root} needs both train-images-idx3-ubyte and train-labels-idx1-ubyte.")
    shards = []
    for is_train, split in ((True, Split.TRAIN), (False, Split.TEST)):
        if image_path := files.get((is_train, "images")):
            label_path = files.get((is_train, "labels"))
            labels = _read_array(tree.root / label_path) if label_path else None
            shards.append(make_array_shard(image_path, _read_array(tree.root / image_path), labels, split))
    return build_raw_dataset(tree, shards)


def _read_array(path: Path) -> np.ndarray:
    """An IDX file is two zero bytes, the element type, the rank, a big-endian uint32 per axis, and the elements."""
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        if not content.startswith(_UINT8_MAGIC):
            raise ValueError("it lacks the header of a uint8 IDX file")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is corrupt: {get_first_line(error)}.") from None
