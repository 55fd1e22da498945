"""The binary batches of CIFAR-10 and CIFAR-100. A record is the label bytes, then three 32x32 color planes."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from cgan_base.errors import InputError
from cgan_data.classes import resolve_class_names
from cgan_data.formats.common.partition import build_raw_dataset, make_array_shard
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.split_names import Split
from cgan_data.structure.splits import assign_shard_splits

_IMAGE_BYTES = 3 * 32 * 32
_CIFAR_10 = re.compile(r"(data_batch_.*|test_batch)\.bin|batches\.meta\.txt")
_CIFAR_100 = re.compile(r"(train|test)\.bin|fine_label_names\.txt")


def find_files(tree: FileTree) -> list[str]:
    names = {path: posixpath.basename(path) for path in tree.find_files((".bin", ".txt")) if not tree.is_single_file}
    is_cifar_10 = "data_batch_1.bin" in names.values()
    if not is_cifar_10 and not {"train.bin", "test.bin"} <= set(names.values()):
        return []
    return [path for path, name in names.items() if (_CIFAR_10 if is_cifar_10 else _CIFAR_100).fullmatch(name)]


def read(tree: FileTree, paths: Sequence[str]) -> RawDataset:
    """A CIFAR-100 record has a coarse label and then a fine label. Only the fine label is read."""
    record_bytes = _IMAGE_BYTES + (1 if _CIFAR_10.fullmatch(posixpath.basename(paths[0])) else 2)
    shards = []
    for path in assign_shard_splits(tree, [path for path in paths if path.endswith(".bin")]):
        content = np.fromfile(tree.root / path, np.uint8)
        if not content.size or content.size % record_bytes:
            raise InputError(f"{tree.root / path} is corrupt: its size is not a multiple of {record_bytes} bytes.")
        records = content.reshape(-1, record_bytes)
        split = Split.TEST if posixpath.basename(path).startswith("test") else Split.TRAIN
        shards.append(
            make_array_shard(
                path, records[:, -_IMAGE_BYTES:].reshape(-1, 3, 32, 32), records[:, -_IMAGE_BYTES - 1], split
            )
        )
    classes = next((resolve_class_names(tree.root / path) for path in paths if path.endswith(".txt")), None)
    return build_raw_dataset(tree, shards, classes=classes)
