"""Image files, labeled by their directories, by their names, or by tables."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cgan_base.errors import InputError, format_list
from cgan_data.formats.common.partition import Shard, build_raw_dataset, parse_text_labels
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import SYNTHETIC
from cgan_data.formats.tables import label_table
from cgan_data.formats.tables.label_table import Table
from cgan_data.images.encoding import format_file_stem
from cgan_data.images.image_file import ImageFiles
from cgan_data.structure.class_layout import find_known_class, infer_class_layout
from cgan_data.structure.file_index import FileIndex, Row, apply_row_splits, assign_row_splits
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.file_types import describe_unsupported_container
from cgan_data.structure.inventory import CONTAINER, FILE, IGNORED, ROW
from cgan_data.structure.split_names import Split, is_generic_name
from cgan_data.structure.splits import get_directory

SYNTHETIC_INFIX = f".{SYNTHETIC}"
"""It precedes the suffix of a generated image that is stored beside real ones."""

_SYNTHETIC_NAME = re.compile(rf"[0-9]{{9}}{re.escape(SYNTHETIC_INFIX)}\.\w+$")


class ResolvedRows(NamedTuple):
    rows: list[Row]
    paths: list[str]
    """The file of each row."""


def read(tree: FileTree) -> RawDataset:
    """A table that labels training images takes precedence over directories, and directories over file names."""
    tables = label_table.read_tables(tree)
    if not _has_training_labels(tree, tables):
        layout = infer_class_layout(tree)
        if (layout.class_count < 2 or layout.is_from_file_names) and not tree.is_legacy:
            tables = label_table.read_tables(tree, any_name=True)
        if not _has_training_labels(tree, tables):
            _validate_classes(tree, tables, layout.class_count, layout.labels)
            rows, paths = resolve_rows(tree, tables)
            labels = layout.labels | {path: row.label for path, row in _get_labeled_rows(tree, rows, paths).items()}
            splits = apply_row_splits(layout.splits, rows, paths)
            notes = ("The classes are read from the file names",) * layout.is_from_file_names
            return replace(build_image_dataset(tree, splits, labels), notes=notes)
    return _read_labeled_by_tables(tree, tables)


def build_image_dataset(tree: FileTree, splits: Mapping[str, Split], labels: Mapping[str, Any]) -> RawDataset:
    paths = list(splits)
    tree.inventory.accounted_paths.update(paths)
    image_files = ImageFiles(lambda: map(tree.make_image_file, paths))
    is_synthetic = [bool(_SYNTHETIC_NAME.search(path)) for path in paths]
    shard = Shard(image_files, list(map(labels.get, paths)), list(splits.values()), paths.__getitem__, is_synthetic)
    return build_raw_dataset(tree, [shard], FILE)


def resolve_rows(tree: FileTree, tables: Sequence[Table], images: Sequence[str] | None = None) -> ResolvedRows:
    """Return the rows that give a label or a split. A labeled row is kept even if its file does not exist."""
    index, resolved = FileIndex(tree, images), ResolvedRows([], [])
    for table in tables:
        if _is_class_list(tree, table) or (table.label_error and not any(row.split for row in table.rows)):
            continue
        missing_rows = []
        for row in table.rows:
            path = index.resolve(row)
            if row.label is not None or index.exists(path) or (table.requires_labels and row.split <= Split.TRAIN):
                resolved.rows.append(row)
                resolved.paths.append(path)
            else:
                missing_rows.append(str(row))
        if len(missing_rows) < len(table.rows):
            tree.inventory.add_files(CONTAINER, "table", [table.path])
            tree.inventory.add(IGNORED, "no label and no such file", ROW, len(missing_rows), missing_rows)
    return resolved


def _is_class_list(tree: FileTree, table: Table) -> bool:
    """Whether a table with the columns id and label maps class indices to names, with one row per class."""
    is_unique = len({row.label for row in table.rows}) == len(table.rows) < len(tree.images) / 2
    return table.has_ids and table.requires_labels and is_unique


def _has_training_labels(tree: FileTree, tables: Sequence[Table]) -> bool:
    return any(
        not table.label_error
        and not _is_class_list(tree, table)
        and any(row.split <= Split.TRAIN for row in table.rows)
        for table in tables
    ) or (tree.is_single_file and not any(table.label_error for table in tables))


def _validate_classes(tree: FileTree, tables: Sequence[Table], class_count: int, labels: Mapping[str, str]) -> None:
    """Raise if there is no class, or only a directory such as images/ beside a file that may have the labels."""
    if class_count > 1 or (class_count and (tree.is_legacy or not any(map(is_generic_name, set(labels.values()))))):
        return
    errors = [table.label_error for table in sorted(tables, key=_get_min_split) if table.label_error]
    if message := next(filter(None, [*errors, *map(describe_unsupported_container, tree.paths)]), None):
        raise InputError(message)
    if not class_count and not all(map(labels.__contains__, tree.images)):
        raise InputError(
            f"{tree.root} has no class directories for its training images, such as {format_list(tree.images[-1:])}. "
            "Use CLASS/image.png or train/CLASS/image.png, name the files like CLASS_1.png, or add a table labels.csv "
            "with the columns file and label. If train and test are class names, rename them."
        )


def _get_min_split(table: Table) -> Split:
    return min((row.split for row in table.rows), default=Split.NONE)


def _get_labeled_rows(tree: FileTree, rows: Sequence[Row], paths: Sequence[str]) -> dict[str, Row]:
    first_rows: dict[str, Row] = {}
    for row, path in zip(rows, paths, strict=True):
        if row.label is not None and (first_row := first_rows.setdefault(path, row)) is not row:
            if first_row.label != row.label:
                raise InputError(f"{row.file} has two labels: see {first_row} and {row}. Remove one of these rows.")
            tree.inventory.add(IGNORED, "repeats another row", ROW, 1, [str(row)])
    return first_rows


def _read_labeled_by_tables(tree: FileTree, tables: Sequence[Table]) -> RawDataset:
    rows, paths = resolve_rows(tree, tables)
    splits, labeled_rows = assign_row_splits(tree, rows, paths), _get_labeled_rows(tree, rows, paths)
    strict_tables = {table.path for table in tables if table.requires_labels}
    for row, path in zip(rows, paths, strict=True):
        if row.table in strict_tables and path not in labeled_rows and splits[path] <= Split.TRAIN:
            raise InputError(f"{tree.root / row.table}, {row.position}, has no label. Fill it in or remove it.")
    texts = {path: row.label for path, row in labeled_rows.items()}
    classes = set(filter(None, texts.values()))
    for path in splits.keys() - set(paths):  # A held-out split may have class directories instead of a table.
        if splits[path] > Split.TRAIN and (name := find_known_class(path.split("/")[:-1][::-1], classes)):
            texts[path] = name
    _validate_coverage(tree, splits, labeled_rows)
    label_paths = list(texts)
    labels = parse_text_labels(tree, list(texts.values()), lambda index: str(labeled_rows[label_paths[index]]))
    raw_dataset = build_image_dataset(tree, splits, dict(zip(label_paths, labels, strict=True)))
    return replace(raw_dataset, external_files=get_unlisted_files(tree, paths))


def _validate_coverage(tree: FileTree, splits: Mapping[str, Split], labeled_rows: Mapping[str, Row]) -> None:
    """Raise if the tables omit most training images, and those may be in class directories."""
    paths = [path for path in tree.images if path not in labeled_rows and splits[path] <= Split.TRAIN]
    directories = sorted(set(map(get_directory, paths)))
    if len(paths) > len(labeled_rows) > 0 and len(directories) > 1 and not tree.is_legacy:
        table_path = tree.root / next(iter(labeled_rows.values())).table
        raise InputError(
            f"{table_path} labels {len(labeled_rows):,} images but omits {len(paths):,} in "
            f"{format_list(directories, 3)}. To use the table's labels, give its own path. To use the directories as "
            "classes, move the table away."
        )


def get_unlisted_files(tree: FileTree, paths: Sequence[str]) -> tuple[str, ...]:
    """Return the absolute paths of the files that tables name but `tree` does not contain."""
    names = (tree.make_image_file(path).name for path in sorted(set(paths) - set(tree.paths)))
    return tuple(map(os.path.abspath, names))


def get_image_path(directory: str, index: int, suffix: str) -> str:
    """Return the relative path of the generated image `index` in `directory`."""
    return f"{directory}/{format_file_stem(index)}{suffix}"
