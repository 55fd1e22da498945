"""A CSV or JSON Lines table whose numeric columns give one vector per row. In training, each row names an image."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import MAX_COLUMNS
from cgan_data.formats.common.partition import partition_records
from cgan_data.formats.common.raw_dataset import PLACEHOLDER_CLASSES, RawDataset, RawSplit
from cgan_data.formats.directories import get_unlisted_files
from cgan_data.formats.tables import label_table
from cgan_data.formats.tables.rows import NoHeaderError, read_records
from cgan_data.images.image_file import ImageFiles
from cgan_data.structure.file_index import FileIndex, Row, assign_row_splits
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.inventory import CONTAINER, IGNORED, ROW
from cgan_data.structure.split_names import Split, merge_splits, parse_split_column

_ROW_INDEX_HEADER = re.compile(r"|unnamed\d*|id|index|row|(image|img|file)id")
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_AMBIGUOUS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class NoNumericColumnsError(InputError):
    """The table has no numeric columns, or their names are not distinct."""


@dataclass(frozen=True)
class VectorTable:
    columns: tuple[str, ...]
    values: np.ndarray
    """float32 [rows, columns]."""
    ignored_headers: list[str]
    lines: list[int]
    files: list[str]
    splits: list[Split]


def read(tree: FileTree) -> RawDataset:
    vectors_by_table, rows = {}, []
    paths = label_table.find_tables(tree) or label_table.find_tables(tree, any_name=True)
    for path, table_split in label_table.assign_table_splits(tree, paths).items():
        # A test table often lists only files.
        with suppress(*((NoHeaderError, NoNumericColumnsError) if table_split > Split.TRAIN else ())):
            vectors_by_table[path] = vectors = read_vectors(
                tree.root / path,
                lambda headers: bool(label_table.find_columns(headers, "file")),
                "a file column and numeric columns",
                tree,
            )
            for line, file, split in zip(vectors.lines, vectors.files, vectors.splits, strict=True):
                rows.append(Row(path, f"line {line}", file, None, max(split, table_split)))
    if not vectors_by_table:
        raise InputError(f"{tree.root} has no table of files and numbers. Name it metadata.csv, or give its own path.")
    if row := next((row for row in rows if not row.file), None):
        raise InputError(f"{row} has numbers but no file. Fill it in or remove it.")
    first_table = next(iter(vectors_by_table.values()))
    if any(set(vectors.columns) != set(first_table.columns) for vectors in vectors_by_table.values()):
        raise InputError(
            f"The tables {format_list(vectors_by_table)} in {tree.root} must have the same numeric columns."
        )
    values = np.concatenate([vectors.values[:, np.argsort(vectors.columns)] for vectors in vectors_by_table.values()])[
        :, np.argsort(np.argsort(first_table.columns))
    ]
    paths = list(map(FileIndex(tree).resolve, rows))
    splits = assign_row_splits(tree, rows, paths)
    # A file may have several vectors, such as one for each of its captions. A repeated row counts once.
    indices = list({(path, values[index].tobytes()): index for index, path in enumerate(paths)}.values())
    repeated_rows = [str(rows[index]) for index in sorted(set(range(len(rows))) - set(indices))]
    tree.inventory.add(IGNORED, "repeats another row", ROW, len(repeated_rows), repeated_rows)
    tree.inventory.add_files(CONTAINER, "table", vectors_by_table)
    tree.inventory.accounted_paths.update(paths)
    is_training, is_held_out = partition_records(
        tree, [splits[paths[index]] for index in indices], [True] * len(indices), lambda i: str(rows[indices[i]]), ROW
    )

    def make_split(mask: np.ndarray) -> RawSplit:
        selected_indices = list(compress(indices, mask))
        image_files = ImageFiles(lambda: (tree.make_image_file(paths[index]) for index in selected_indices))
        return RawSplit(image_files, np.zeros(len(selected_indices), np.int64), values[selected_indices])

    notes = (
        (f"Ignored columns, which contain text or row numbers: {format_list(map(repr, first_table.ignored_headers))}",)
        if first_table.ignored_headers
        else ()
    )
    held_out = None if is_held_out is None else make_split(is_held_out)
    return RawDataset(
        PLACEHOLDER_CLASSES,
        make_split(is_training),
        held_out,
        notes,
        get_unlisted_files(tree, paths),
        first_table.columns,
    )


def read_vectors(
    table: Path, is_header: Callable[[Sequence[str]], bool], expected_columns: str, tree: FileTree | None = None
) -> VectorTable:
    """Read the numeric columns of `table`. If `tree` is given, also read the file column and the split columns."""
    lines: list[int] = []
    cells: dict[str, list[Any]] = {}
    for line, headers, row in read_records(table, is_header, expected_columns):
        for header, cell in _expand_lists(headers, row):
            if len(column := cells.setdefault(header, [])) > len(lines) and label_table.normalize_header(header):
                raise InputError(f"{table} has two columns named {header!r}.")
            column[len(column) :] = [*[None] * (len(lines) - len(column)), cell]
        if len(cells) > MAX_COLUMNS:
            raise InputError(f"{table} has over {MAX_COLUMNS:,} columns.")
        lines.append(line)
    if not lines:
        raise InputError(f"{table} has no rows.")

    numeric_columns, ignored_headers, files, split_columns = {}, [], [], []
    file_index = label_table.select_column(table, list(cells), "file") if tree else None
    for index, (header, column) in enumerate(cells.items()):
        column += [None] * (len(lines) - len(column))
        if index == file_index:
            files = ["" if cell is None else str(cell).strip() for cell in column]
        elif tree and (splits := parse_split_column(table, header, column, tree.is_legacy)):
            split_columns.append(splits)
        elif not _ROW_INDEX_HEADER.fullmatch(label_table.normalize_header(header)) and (
            values := _parse_column(table, header, column, lines)
        ):
            numeric_columns[header] = values
        elif header:
            ignored_headers.append(header)
    if not numeric_columns or len({header.casefold() for header in numeric_columns}) < len(numeric_columns):
        raise NoNumericColumnsError(f"{table} needs numeric columns with distinct names. It has: {format_list(cells)}.")
    vectors = np.array(list(numeric_columns.values()), np.float32).T
    return VectorTable(
        tuple(numeric_columns), vectors, ignored_headers, lines, files, merge_splits(len(lines), split_columns)
    )


def _expand_lists(headers: Sequence[str], row: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield (header, cell) pairs. A list, such as an embedding, becomes one column per item."""
    for header, cell in zip(map(str.strip, headers), row, strict=False):
        if isinstance(cell, str) and cell.startswith("["):
            with suppress(ValueError):
                cell = json.loads(cell)
        yield from (
            ((f"{header}[{i}]", item) for i, item in enumerate(cell)) if isinstance(cell, list) else [(header, cell)]
        )


def _parse_column(table: Path, header: str, column: list[Any], lines: list[int]) -> list[float] | None:
    """Return None for a text column. If at least half of the non-empty cells are numbers, all cells must be."""
    texts = ["" if cell is None else str(cell).strip().casefold() for cell in column]
    if (comma_texts := [text for text in texts if "," in text]) and all(map(_AMBIGUOUS_COMMA.fullmatch, comma_texts)):
        raise InputError(
            f"{table}, column {header!r}: is the comma in {comma_texts[0]} decimal? Write numbers with a point."
        )
    values = list(map(_parse_number, texts))
    invalid_rows = [row for row, number in enumerate(values) if math.isnan(number)]
    if 2 * (len(values) - len(invalid_rows)) < max(sum(map(bool, texts)), 1):
        return None
    if invalid_rows:
        raise InputError(
            f"{table}, line {lines[invalid_rows[0]]}: {header!r} must be a number, not {texts[invalid_rows[0]]!r}."
        )
    return values


def _parse_number(text: str) -> float:
    """Return NaN if `text` is not a boolean or a number within the range of float32."""
    with suppress(ValueError):
        number = _BOOLEANS[text] if text in _BOOLEANS else float(text.replace(",", "."))
        return number if abs(number) < 1e38 else math.nan
    return math.nan
