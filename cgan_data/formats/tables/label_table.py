"""Label tables: CSV or JSON Lines with a file column and a label column or one-hot columns, and split lists."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import MAX_COLUMNS
from cgan_data.formats.tables import stylegan
from cgan_data.formats.tables.rows import NoHeaderError, TableRecord, read_records
from cgan_data.structure.file_index import Row
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.file_types import TABLE_SUFFIXES, get_suffix
from cgan_data.structure.split_names import (
    Split,
    merge_splits,
    parse_boolean,
    parse_split_column,
    parse_split_name,
    split_words,
)
from cgan_data.structure.splits import assign_container_splits, get_stem

# For each role, the headers in descending order of priority. Split rule version 1 knows only the first.
_HEADERS = {
    "file": (
        "file|filename|filepath|path|image|imagepath|imagefile|imagename|img",
        "(image|img)?(file)?(name|path)s|files|images|fname|imagefilename|img(path|name|file)",
        "(image|img|file|photo)id|idcode",
        "id",
        "name",
    ),
    "label": (
        "label|labels|class|classname|category|target",
        "(label|category)name|finelabel|diagnosis|dx|breed|species|emotion",
        "(class|label|category)(id|index|idx)",
    ),
}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_LEGACY_STEMS = ("metadata", "labels")
_LABEL_WORDS = {"metadata", "label", "labels", "classes", "annotations", "groundtruth", "truth"}
_RESULT_WORDS = {"submission", "pred", "preds", "prediction", "predictions", "results", "log"}
_TINY_IMAGENET_LABELS = "val_annotations.txt"


@dataclass(frozen=True)
class Table:
    path: str
    rows: list[Row]
    label_error: str | None = None
    """Why the table has no labels, if it has none."""
    has_ids: bool = False
    """Whether the file column has a header such as `id`, which may not refer to files at all."""
    requires_labels: bool = False
    """Whether a training row without a label is an error."""


def find_tables(tree: FileTree, any_name: bool = False) -> list[str]:
    """Return the tables whose names indicate labels or a split. Submissions and predictions are never labels."""
    paths = [path for path in tree.paths if get_suffix(path) in TABLE_SUFFIXES]
    if tree.is_single_file:
        return paths
    if tree.is_legacy:
        return [path for path in paths if posixpath.splitext(path)[0].lower() in _LEGACY_STEMS]
    return [
        path
        for path in paths
        if not (words := set(split_words(get_stem(path)))) & _RESULT_WORDS
        and (any_name or words & _LABEL_WORDS or parse_split_name(get_stem(path)))
    ]


def assign_table_splits(tree: FileTree, paths: Sequence[str]) -> dict[str, Split]:
    """A table that is given alone is for training, whatever its name."""
    name = parse_split_name(get_stem(paths[0])) if tree.is_single_file and paths else None
    return {paths[0]: Split.TRAIN} if name and name.split is Split.TRAIN else assign_container_splits(tree, paths)


def read_tables(tree: FileTree, any_name: bool = False) -> list[Table]:
    """Read the tables and split lists of `tree`. In a directory, those without a file column are skipped."""
    tables = [Table(path, stylegan.read_rows(tree, path)) for path in stylegan.find_files(tree)]
    for path, split in assign_table_splits(tree, find_tables(tree, any_name)).items():
        with suppress(*(() if tree.is_single_file else (NoHeaderError,))):
            tables.append(_read_table(tree, path, split))
    for path in () if tree.is_legacy or tree.is_single_file else tree.find_files((".txt",)):
        if (name := parse_split_name(get_stem(path))) and name.is_exact and name.split is not Split.TRAIN:
            tables.append(_read_split_list(tree, path, name.split))
    return tables


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())


def find_columns(headers: Sequence[str], role: str) -> list[int]:
    """Return the indices of the best candidates for the role `file` or `label`."""
    names = list(map(normalize_header, headers))
    candidates = ([i for i, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in _HEADERS[role])
    return next(filter(None, candidates), [])


def select_column(table: Path, headers: Sequence[str], role: str) -> int | None:
    if len(indices := find_columns(headers, role)) > 1:
        names = format_list(normalize_header(headers[index]) for index in indices)
        raise InputError(f"{table} has several columns that could be the {role}: {names}. Keep one.")
    return next(iter(indices), None)


@lru_cache(64)
def _is_header(cells: tuple[str, ...], roles: tuple[str, ...], min_cell_count: int) -> bool:
    return sum(map(bool, cells)) >= min_cell_count and all(find_columns(cells, role) for role in roles)


def _read_rows(table: Path, roles: tuple[str, ...], min_cell_count: int) -> list[TableRecord]:
    expected = "the columns file and label"
    return list(read_records(table, lambda cells: _is_header(tuple(cells), roles, min_cell_count), expected))


def _read_columns(table: Path) -> tuple[list[int], list[str], list[list[Any]]]:
    """Return the line numbers, the headers and the columns. The header row is the one that names the most roles."""
    for roles in (("file", "label"), ("file",)):
        with suppress(NoHeaderError):
            rows = _read_rows(table, roles, 2)
            break
    else:
        rows = _read_rows(table, ("file",), 1)
    lines = [line for line, _, _ in rows]
    if all(headers == rows[0][1] for _, headers, _ in rows):
        headers = rows[0][1] if rows else []
        return lines, headers, [[row[i] if i < len(row) else None for _, _, row in rows] for i in range(len(headers))]
    objects = [dict(zip(keys, values, strict=True)) for _, keys, values in rows]
    if len(headers := list(dict.fromkeys(key for item in objects for key in item))) > MAX_COLUMNS:
        raise InputError(f"{table} has over {MAX_COLUMNS:,} columns.")
    return lines, headers, [[item.get(key) for item in objects] for key in headers]


def _read_table(tree: FileTree, path: str, table_split: Split) -> Table:
    table = tree.root / path
    lines, headers, columns = _read_columns(table)
    file_index, label_index = (select_column(table, headers, role) for role in ("file", "label"))
    if file_index is None:
        return Table(path, [], f"{table} lists no image.")
    names = list(map(normalize_header, headers))
    if tree.is_legacy and not all(set(names) & set(patterns[0].split("|")) for patterns in _HEADERS.values()):
        return Table(path, [], f"{table} needs a header row that names the columns file and label.")

    def get_texts(index: int) -> list[str]:
        for line, cell in zip(lines, columns[index], strict=True):
            if isinstance(cell, list | dict):
                raise InputError(f"{table}, line {line}, must give one file and one label.")
        return ["" if cell is None else str(cell).strip() for cell in columns[index]]

    split_columns = {
        index: parse_split_column(table, header, columns[index], tree.is_legacy, label_index is not None)
        for index, header in enumerate(headers)
        if index not in (file_index, label_index)
    }
    splits = merge_splits(len(lines), [[table_split] * len(lines), *split_columns.values()])
    labels: Sequence[str | None] = [None] * len(lines)
    label_error = None
    if label_index is not None:
        texts = get_texts(label_index)
        labels = [None if text.casefold() in _MISSING else unicodedata.normalize("NFC", text) for text in texts]
    else:
        other_columns = [(headers[index], columns[index]) for index, split in split_columns.items() if not split]
        try:
            labels = _decode_one_hot(table, lines, other_columns)
        except InputError as error:
            label_error = str(error)
    files = get_texts(file_index)
    rows = [
        Row(path, f"line {line}", file, label, split)
        for line, file, label, split in zip(lines, files, labels, splits, strict=True)
    ]
    if not label_error and (row := next((row for row in rows if not row.file), None)):
        raise InputError(f"{table}, {row.position}, has no file. Fill it in or remove it.")
    is_id = names[file_index] in ("id", "name")
    return Table(path, rows, label_error, is_id, label_index is not None)


def _decode_one_hot(table: Path, lines: Sequence[int], columns: Sequence[tuple[str, list[Any]]]) -> list[str | None]:
    """A row of zeros has no label."""
    bit_columns = []
    for header, cells in columns:
        texts = ["" if cell is None else str(cell).strip() for cell in cells]
        bits = list(map(parse_boolean, texts))
        if header.strip() and 2 * bits.count(None) <= sum(map(bool, texts)):
            if None in bits:  # Skipping the column would drop its class.
                raise InputError(f"{table}, line {lines[bits.index(None)]}: the column {header!r} must be 0 or 1.")
            bit_columns.append((unicodedata.normalize("NFC", header.strip()), bits))
    if len(bit_columns) < 2:
        raise InputError(
            f"{table} needs a header row that names a label column, or one column of 0 and 1 per class. "
            f"Rename the right one to label: {format_list(repr(header) for header, _ in columns) or 'it has no other'}."
        )
    labels: list[str | None] = [None] * len(lines)
    for header, bits in bit_columns:
        for index in (index for index, bit in enumerate(bits) if bit):
            if labels[index] is not None:
                raise InputError(
                    f"{table}, line {lines[index]}, has both {labels[index]!r} and {header!r}, so it is not one-hot. "
                    "Add a label column, or use --preset vector for several attributes per image."
                )
            labels[index] = header
    return [None if label and label.lower() in ("unlabeled", "unlabelled") else label for label in labels]


def _read_split_list(tree: FileTree, path: str, split: Split) -> Table:
    """Read a file such as test.txt: one image per line, optionally followed by a tab or an integer."""
    has_labels = posixpath.basename(path) == _TINY_IMAGENET_LABELS
    rows = []
    for line, text in enumerate((tree.root / path).read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        file, *cells = re.split(r"\t| (?=-?\d+$)", text.strip())
        if file:
            rows.append(Row(path, f"line {line}", file, cells[0] if has_labels and cells else None, split))
    return Table(path, rows, None if has_labels else f"{tree.root / path} has no labels.", has_ids=True)
