"""NumPy archives: `images`, `labels` and optionally `classes`, or Keras's `x_train` and `y_train`."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from io import RawIOBase
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.conditions import CONDITION_TYPES, PRESETS, Condition
from cgan_data.formats.arrays import Arrays, make_count_error, read_paired_arrays
from cgan_data.formats.common.partition import (
    build_raw_dataset,
    concatenate_records,
    make_array_shard,
    partition_records,
)
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import SYNTHETIC, Chunk, Layout
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.inventory import ROW
from cgan_data.structure.split_names import Split, merge_splits, parse_split_column, parse_split_name, split_words
from cgan_data.structure.splits import assign_shard_splits

NAME = "{split}-{part:05}.npz"
ENCODED = False

_NAME_KEYS = ("classes", "columns")
_IMAGE_KEYS, _LABEL_KEYS = ("images", "x", "image", "imgs", "data"), ("labels", "y", "label", "targets")


def find_files(tree: FileTree) -> list[str]:
    """If there are image files too, only shards that `write` has named are the dataset."""
    paths = tree.find_files((".npz",))
    return paths if not tree.images or NAME.format(split="train", part=0) in paths else []


def read(tree: FileTree, paths: Sequence[str]) -> RawDataset:
    shards, files = [], _read_files(tree, paths)
    for path, (arrays, file_split) in files.items():
        for split, name, group in _group_by_split(arrays):
            images, labels = (_get_first(group, keys) for keys in (_IMAGE_KEYS, _LABEL_KEYS))
            if images is None:
                continue
            shard = make_array_shard(f"{path}{name}", images, labels, max(split, file_split))
            if (marks := group.get(SYNTHETIC)) is not None and marks.dtype == bool and marks.shape == images.shape[:1]:
                shard = replace(shard, is_synthetic=marks.tolist())
            shards.append(replace(shard, splits=_read_row_splits(tree, path, group, shard.splits)))
    if all(label is None for shard in shards for label in shard.labels):
        conditions = [CONDITION_TYPES[name]() for name in PRESETS]
        hint = "".join(
            f" For {key}, use the preset {condition.preset}."
            for condition in conditions
            if (key := find_condition_key(arrays, condition))
        )
        raise InputError(
            f"{tree.root / path} needs arrays named images and labels, or x_train and y_train. "
            f"It has: {format_list(arrays)}.{hint}"
        )
    return build_raw_dataset(tree, shards, classes=arrays.get("classes"))


def read_paired(tree: FileTree, paths: Sequence[str], condition: Condition) -> RawDataset:
    """Read `images` and the array of conditions. The keys of each split may have a split word, as in `test_images`."""
    pairs, splits, has_condition, names = [], [], [], []
    for path, (arrays, file_split) in _read_files(tree, paths).items():
        for split, name, group in _group_by_split(arrays):
            if (images := group.get("images")) is not None and images.ndim:
                conditions = group[key] if (key := find_condition_key(group, condition)) else None
                if conditions is not None and conditions.shape[:1] != images.shape[:1]:
                    raise make_count_error(len(images), condition, conditions)
                pairs.append((images, conditions))
                splits += _read_row_splits(tree, path, group, [max(split, file_split)] * len(images))
                has_condition += [conditions is not None] * len(images)
                names += [f"{path}{name}"] * len(images)
    if not any(has_condition):
        raise InputError(
            f"{tree.root / path} needs arrays named images and {condition.array_names[0]}. "
            f"It has: {format_list(arrays)}."
        )
    is_training, is_held_out = partition_records(tree, splits, has_condition, names.__getitem__, ROW)

    def select_records(mask: np.ndarray) -> Arrays:
        masks = np.split(mask, np.cumsum([len(images) for images, _ in pairs])[:-1])
        selections = [(pair, group_mask) for pair, group_mask in zip(pairs, masks, strict=True) if group_mask.any()]
        images, conditions = (
            concatenate_records(tree, [(pair[index], group_mask) for pair, group_mask in selections])
            for index in (0, 1)
        )
        return images, conditions

    train = select_records(is_training)
    columns = condition.parse_column_names(arrays.get("columns", ()), np.asarray(train[1]))
    return read_paired_arrays(condition, train, None if is_held_out is None else select_records(is_held_out), columns)


def _read_files(tree: FileTree, paths: Sequence[str]) -> dict[str, tuple[dict[str, np.ndarray], Split]]:
    files = {path: (load_arrays(tree.root / path), split) for path, split in assign_shard_splits(tree, paths).items()}
    if len({repr([np.ravel(arrays.get(key, [])).tolist() for key in _NAME_KEYS]) for arrays, _ in files.values()}) > 1:
        raise InputError(f"The npz files in {tree.root} differ in their arrays named classes or columns.")
    return files


def _group_by_split(arrays: Mapping[str, np.ndarray]) -> list[tuple[Split, str, dict[str, np.ndarray]]]:
    """Group keys such as x_train and train_labels by their split word. Return (split, name suffix, arrays by role)."""
    groups: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        words = split_words(key)
        split_word = next((word for word in words if parse_split_name(word)), "") if words[:1] != ["is"] else ""
        groups.setdefault(split_word, {})["_".join(word for word in words if word != split_word)] = array
    splits = {word: name.split if (name := parse_split_name(word)) else Split.NONE for word in groups}
    # Beside x_train, an array without a split word may contain the test images too.
    has_train = any(
        splits[word] is Split.TRAIN and _get_first(groups[word], _IMAGE_KEYS) is not None for word in groups
    )
    return [
        (splits[word] or (Split.OUTSIDE if has_train else Split.NONE), word and f" ({word})", group)
        for word, group in groups.items()
    ]


def _get_first(arrays: Mapping[str, np.ndarray], keys: Sequence[str]) -> np.ndarray | None:
    return next((arrays[key] for key in keys if key in arrays), None)


def _read_row_splits(
    tree: FileTree, path: str, arrays: Mapping[str, np.ndarray], splits: Sequence[Split]
) -> list[Split]:
    """Combine `splits` with any array that is a split column."""
    columns = [
        parse_split_column(tree.root / path, key, array.astype(str).tolist(), is_legacy=False)
        for key, array in arrays.items()
        if array.shape == (len(splits),) and key not in (*_LABEL_KEYS, *_NAME_KEYS) and not tree.is_legacy
    ]
    return merge_splits(len(splits), [splits, *columns])


def find_condition_key(arrays: Mapping[str, np.ndarray], condition: Condition) -> str | None:
    if len(keys := [key for key in condition.array_names if key in arrays]) > 1:
        raise InputError(f"Any of {format_list(keys)} could be the condition. Join them in one array, or keep one.")
    return next(iter(keys), None)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key.lower(): archive[key] for key in archive.files}
    except (BadZipFile, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is not a readable .npz of plain arrays: {get_first_line(error)}.") from None


def build_condition_arrays(
    conditions: np.ndarray, classes: Sequence[str], condition: Condition | None
) -> dict[str, np.ndarray]:
    """Return the arrays that an npz file has beside `images`: the labels and class names, or the conditions."""
    if condition is None:
        return {"labels": conditions, "classes": np.array(classes)}
    columns = {"columns": np.array(condition.columns)} if condition.columns else {}
    return {condition.array_names[0]: conditions} | columns


def write(file: RawIOBase, chunks: Iterable[Chunk], layout: Layout) -> None:
    """`np.savez` would need every image in memory, and would store the current time."""
    conditions, extra_fields = [], []
    with ZipFile(file, "w") as archive:
        with archive.open(ZipInfo("images.npy"), "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (layout.count, *layout.shape)}
            np.lib.format.write_array_header_1_0(member, header)
            for chunk in chunks:
                member.write(np.ascontiguousarray(chunk.pixels).data)
                conditions.append(chunk.conditions)
                extra_fields.append(chunk.extra_fields)
        arrays = build_condition_arrays(np.concatenate(conditions), layout.classes, layout.condition)
        arrays |= {name: np.concatenate([fields[name] for fields in extra_fields]) for name in layout.extra_fields}
        for name, array in arrays.items():
            with archive.open(ZipInfo(f"{name}.npy"), "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array)
