"""Resolves the files that table rows name, and determines each one's split."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cgan_base.errors import InputError, format_list
from cgan_data.structure.file_tree import FileTree, list_files
from cgan_data.structure.split_names import Split
from cgan_data.structure.splits import assign_directory_splits, assign_image_splits, get_directory, get_stem


class Row(NamedTuple):
    table: str
    """Relative to the root of the tree."""
    position: str
    """Such as `line 3`."""
    file: str
    label: str | None
    split: Split

    def __str__(self) -> str:
        return f"{self.table}, {self.position}"


class FileIndex:
    """Finds an image by its path relative to the table, or else by its name, with or without the file extension."""

    def __init__(self, tree: FileTree, images: Sequence[str] | None = None) -> None:
        """`images` restricts the search by name."""
        self._tree, self._images, self._paths = tree, images, set(tree.paths)

    def resolve(self, row: Row) -> str:
        """Return a path relative to the root. It is the path as written if no file matches."""
        name = row.file.replace("\\", "/")
        if Path(name).is_absolute():
            return Path(os.path.relpath(name, self._tree.root)).as_posix()
        path = posixpath.normpath(posixpath.join(get_directory(row.table), name))
        return path if self._tree.is_legacy or self.exists(path) else self._search(row, name) or path

    def exists(self, path: str) -> bool:
        return path in self._paths or os.path.isfile(self._tree.make_image_file(path).name)  # noqa: PTH113

    @cached_property
    def _splits(self) -> dict[str, Split]:
        tree = list_files(self._tree.root) if self._tree.is_single_file else self._tree
        images = tree.images if self._images is None else self._images
        return assign_image_splits(tree, images, assign_directory_splits(tree, images, ()))

    @cached_property
    def _paths_by_key(self) -> dict[str, list[str]]:
        """The keys are the last one or two components of a path, with and without the file extension."""
        paths_by_key: dict[str, list[str]] = {}
        for path in self._splits:
            *parents, name = _normalize_name(path).split("/")
            for key in {name, get_stem(name)}:
                paths_by_key.setdefault(key, []).append(path)
                if parents:
                    paths_by_key.setdefault(f"{parents[-1]}/{key}", []).append(path)
        return paths_by_key

    def _search(self, row: Row, name: str) -> str | None:
        name = _normalize_name(posixpath.normpath(name))
        paths = [] if "/" in name else self._paths_by_key.get(_normalize_name(f"{row.label}/{name}"), [])
        if not paths:
            paths = [
                path
                for path in self._paths_by_key.get("/".join(name.split("/")[-2:]), [])
                if any(f"/{_normalize_name(form)}".endswith(f"/{name}") for form in (path, posixpath.splitext(path)[0]))
                # Splits often number their files alike, so test/1.png is no substitute for a missing train/1.png.
                and not (row.split is Split.TRAIN and self._splits[path] > Split.TRAIN and "/" not in name)
            ]
        table_directory = get_directory(row.table)
        paths = [path for path in paths if path.startswith(f"{table_directory}/")] or paths
        paths = [path for path in paths if self._splits[path] is row.split] or paths
        if len(paths) > 1:
            raise InputError(f"{row}: {row.file!r} may be any of {format_list(paths, 3)}. Write its path in the table.")
        return next(iter(paths), None)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def assign_row_splits(tree: FileTree, rows: Sequence[Row], paths: Sequence[str]) -> dict[str, Split]:
    """Return the split of every image in `tree` and in `paths`, which are the resolved files of `rows`."""
    all_paths = list(dict.fromkeys([*paths, *tree.images]))
    if tree.is_legacy:
        splits = dict.fromkeys(all_paths, Split.NONE)
    else:
        # The directory that holds all files of a table given alone is the dataset's root, whatever its name.
        prefix = get_directory(posixpath.commonprefix(all_paths)) if tree.is_single_file else ""
        relative_paths = {path: path.removeprefix(f"{prefix}/") for path in all_paths}
        labels: dict[str, set[str | None]] = {}
        for row, path in zip(rows, paths, strict=True):
            labels.setdefault(get_directory(relative_paths[path]), set()).add(row.label)
        class_directories = {path for path, names in labels.items() if names == {path.rpartition("/")[2]}}
        roles = assign_directory_splits(tree, relative_paths.values(), class_directories)
        relative_splits = assign_image_splits(tree, list(relative_paths.values()), roles)
        splits = {path: relative_splits[relative_path] for path, relative_path in relative_paths.items()}
    for row, path in zip(rows, paths, strict=True):
        if row.label is not None and splits[path] is Split.UNLABELED:
            splits[path] = Split.NONE
    return apply_row_splits(splits, rows, paths)


def apply_row_splits(splits: dict[str, Split], rows: Sequence[Row], paths: Sequence[str]) -> dict[str, Split]:
    """A row can move a file out of the training split, but never into it."""
    splits = dict(splits)
    first_rows: dict[str, Row] = {}
    for row, path in zip(rows, paths, strict=True):
        if row.split and path in splits:
            first_row = first_rows.setdefault(path, row)
            # Validation lists are often part of a list named trainval.
            is_subset = "trainval" in "".join(filter(str.isalpha, (first_row.table + row.table).lower()))
            if (first_row.split is Split.TRAIN) != (row.split is Split.TRAIN) and not is_subset:
                raise InputError(f"{row.file} is in two splits: see {first_row} and {row}. Remove one of these rows.")
            splits[path] = row.split if splits[path] is Split.OUTSIDE else max(splits[path], row.split)
    return splits
