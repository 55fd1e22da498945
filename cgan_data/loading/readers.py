"""Selects the reader for a dataset. A container format has `find_files(tree)` and `read(tree, paths)`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import Condition, SpatialCondition
from cgan_data.formats import cifar, directories, idx, npz, pairs, parquet, webdataset
from cgan_data.formats.common import extract, manifest
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import Archive
from cgan_data.formats.tables import label_table, stylegan, vector_table
from cgan_data.structure.file_tree import CGAN_OUTPUT, FileTree, add_system_files, list_files
from cgan_data.structure.file_types import TAR_SUFFIXES, describe_unsupported_container, get_suffix
from cgan_data.structure.inventory import CONTAINER, IGNORED, UNLABELLED, Inventory
from cgan_data.structure.splits import get_directory

CONTAINER_FORMATS = {"IDX": idx, "CIFAR": cifar, "Parquet": parquet, "WebDataset": webdataset, "npz": npz}
ARCHIVES: dict[str, Archive] = {"parquet": parquet, "webdataset": webdataset, "npz": npz}


@contextmanager
def open_dataset(tree: FileTree, temp_root: Path, condition: Condition | None = None) -> Iterator[RawDataset]:
    """Read `tree`. A zip or tar archive is extracted under `temp_root` until the context exits.

    The result's inventory omits the entries that `tree` already has.
    """
    path = tree.location
    if not extract.is_archive(path) or webdataset.find_files(tree):
        yield _read(replace(tree, inventory=Inventory()), condition, tree.inventory)
        return
    with tempfile.TemporaryDirectory(dir=temp_root) as directory:
        root = Path(directory, path.name)
        try:
            extracted_tree = list_files(extract.extract_archive(path, root), tree.is_legacy)
            # The system files beside a wrapper directory, such as __MACOSX.
            for parent in extracted_tree.root.relative_to(root).parents:
                add_system_files(extracted_tree.inventory, root, parent)
            raw_dataset = _read(extracted_tree, condition, extracted_tree.inventory)
            if outside_files := [
                name for name in raw_dataset.external_files if not Path(name).resolve().is_relative_to(root.resolve())
            ]:
                raise InputError(f"{path} names a file outside itself: {outside_files[0]}.")
            yield replace(raw_dataset, external_files=())
        except InputError as error:
            raise InputError(str(error).replace(str(root), str(path))) from None


def _read(tree: FileTree, condition: Condition | None, listing_inventory: Inventory) -> RawDataset:
    """Read `tree`, and add every file that the reader did not use to the inventory."""
    manifest.require_finished(tree.location)
    raw_dataset = _read_paired(tree, condition) if condition else _read_labeled(tree)
    if raw_dataset is None:
        raise _make_unknown_format_error(tree, condition, listing_inventory)
    images = set(tree.images)
    for path in tree.paths:
        if path in tree.inventory.accounted_paths:
            continue
        if path in images:
            tree.inventory.add_files(UNLABELLED, "in no table or shard", [path])
        else:
            tree.inventory.add_files(
                IGNORED, f"unused file type {get_suffix(path)[:12] or 'without extension'}", [path]
            )
    return replace(manifest.mark_synthetic_images(tree.location, raw_dataset), inventory=tree.inventory.entries)


def _read_labeled(tree: FileTree) -> RawDataset | None:
    has_class_directories = len(set(map(get_directory, tree.images)) - {""}) > 1
    for name, container_format in CONTAINER_FORMATS.items():
        if not (paths := container_format.find_files(tree)):
            continue
        if has_class_directories and not tree.is_legacy:
            raise InputError(
                f"{tree.root} has both {name} files, such as {paths[0]}, and directories of images, such as "
                f"{get_directory(tree.images[-1])}. Give the path of the one to read, or move the other away."
            )
        if not has_class_directories or (container_format not in (parquet, webdataset) and "/" not in paths[0]):
            tree.inventory.add_files(CONTAINER, name, paths)
            return manifest.restore_class_names(tree.location, container_format.read(tree, paths))
    if not (label_table.find_tables(tree) or stylegan.find_files(tree) or (tree.images and not tree.is_single_file)):
        return None
    return manifest.restore_class_names(tree.location, manifest.read_class_directories(tree) or directories.read(tree))


def _read_paired(tree: FileTree, condition: Condition) -> RawDataset | None:
    if paths := npz.find_files(tree):
        tree.inventory.add_files(CONTAINER, "npz", paths)
        return npz.read_paired(tree, paths, condition)
    if isinstance(condition, SpatialCondition):
        return pairs.read(tree, condition) if tree.images and not tree.is_single_file else None
    return vector_table.read(tree) if not tree.is_single_file or label_table.find_tables(tree) else None


def _make_unknown_format_error(tree: FileTree, condition: Condition | None, listing_inventory: Inventory) -> InputError:
    path = tree.location
    for container in tree.paths:
        if message := describe_unsupported_container((tree.root / container).as_posix()):
            return InputError(message)
    if not tree.is_single_file and (archives := tree.find_files((".zip", *TAR_SUFFIXES))):
        return InputError(f"{path} has only archives: {format_list(archives)}. Extract them, or give the path of one.")
    if entry := next((entry for entry in listing_inventory.entries if entry.reason == CGAN_OUTPUT), None):
        return InputError(
            f"{path} has no images except cgan's own output, such as {entry.examples[0]}. "
            "To read a generated dataset, give its own directory."
        )
    if condition:
        expected_format = (
            "a directory of images" if isinstance(condition, SpatialCondition) else "a CSV or JSON Lines table"
        )
        return InputError(
            f"{path} is not a dataset of images with {condition.noun}. Give {expected_format}, a zip or tar, or an npz."
        )
    return InputError(
        f"{path} is not a dataset. Give a directory of class directories, a zip or tar of one, a CSV or JSON Lines "
        "table, or Parquet, WebDataset, npz, IDX or CIFAR binary files."
    )
