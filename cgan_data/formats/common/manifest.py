"""Reads the manifest of `cgan generate`, which has the class names that directories and tar files cannot store."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cgan_base.errors import InputError
from cgan_data.classes import resolve_class_names
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.directories import build_image_dataset
from cgan_data.images.image_file import ImageFiles
from cgan_data.structure.file_tree import GENERATED_NAME, FileTree
from cgan_data.structure.split_names import Split
from cgan_data.structure.splits import get_directory


def require_finished(path: Path) -> None:
    if any(path.glob(".cgan-*.plan")) and not (path / "manifest.json").exists():
        raise InputError(f"{path} is an unfinished `cgan generate`. Run that command again to finish it.")


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return an empty dict if `directory` has no manifest from cgan."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (manifest := json.loads((directory / "manifest.json").read_bytes()))["cgan_manifest"]:
            return manifest
    return {}


def read_class_directories(tree: FileTree) -> RawDataset | None:
    """Read the directory format. Its manifest lists the class directories, so a class may be named like a split."""
    with suppress(ValueError, KeyError, TypeError):
        manifest = _read_manifest(tree.root)
        prefixes = {"train/": Split.TRAIN, "test/": Split.TEST} if "real" in manifest else {"": Split.NONE}
        roles = {prefix + name: (split, name) for prefix, split in prefixes.items() for name in manifest["folders"]}
        if image_roles := {path: roles[get_directory(path)] for path in tree.images if "/" in path}:
            splits = dict.fromkeys(tree.images, Split.NONE) | {path: role[0] for path, role in image_roles.items()}
            return build_image_dataset(tree, splits, {path: role[1] for path, role in image_roles.items()})
    return None


def restore_class_names(path: Path, source: RawDataset) -> RawDataset:
    """Apply the manifest's class names, omitting classes without images.

    Return `source` unchanged if there is no manifest, or if class directories or a held-out split were added.
    """
    require_finished(path)
    with suppress(ValueError, KeyError, TypeError):
        manifest = _read_manifest(path)
        classes = manifest["classes"]
        stored_names = (
            list(map(str, range(len(classes))))
            if manifest["format"] == "webdataset"
            else manifest.get("folders", classes)
        )
        class_by_stored_name = dict(zip(stored_names, classes, strict=True))
        present_labels, labels = np.unique(source.train.labels, return_inverse=True)
        names = resolve_class_names([class_by_stored_name[source.classes[label]] for label in present_labels])
        # With real images, every class has training images, so the labels of the test split stay valid.
        if source.held_out is None or ("real" in manifest and len(names) == len(source.classes)):
            return replace(source, classes=names, train=replace(source.train, labels=labels))
    return source


def mark_synthetic_images(path: Path, source: RawDataset) -> RawDataset:
    """Mark the training images of a dataset that was generated without real images, whose files have no marks.

    Real image files may have been added to its directories, so in that format the file name decides.
    """
    if not (manifest := _read_manifest(path)) or "real" in manifest:
        return source
    is_synthetic = np.ones(len(source.train.labels), bool)
    if manifest.get("format") == "folder" and isinstance(files := source.train.images, ImageFiles):
        is_synthetic[:] = [bool(GENERATED_NAME.fullmatch(Path(file.name).name)) for file in files]
    return replace(source, train=replace(source.train, is_synthetic=is_synthetic))
