"""Parses CSV and JSON Lines files into rows of cells."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from cgan_base.errors import InputError, get_first_line
from cgan_data.structure.file_types import IMAGE_SUFFIXES

TableRecord = tuple[int, list[str], list[Any]]
"""A row's line number, headers and cells."""

_MAX_TITLE_ROW_COUNT = 20
_END_MARKER = "\uffff"  # A noncharacter, appended as a last row. An unclosed quote absorbs it.


class NoHeaderError(InputError):
    """The table has no row with the expected column headers."""


def read_records(
    table: Path, is_header: Callable[[Sequence[str]], bool], expected_columns: str
) -> Iterator[TableRecord]:
    """Yield the rows after the first row that satisfies `is_header`. `expected_columns` describes it for messages."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        yield from (_parse_json_lines if table.suffix.lower() in (".jsonl", ".ndjson") else _parse_csv)(
            table, text, is_header, expected_columns
        )
    except UnicodeDecodeError:
        raise InputError(f"{table} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.") from None


def _parse_csv(
    table: Path, text: str, is_header: Callable[[Sequence[str]], bool], expected_columns: str
) -> Iterator[TableRecord]:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(f"{text}\n{_END_MARKER}"), delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            if not (header := next(filter(is_header, islice(reader, _MAX_TITLE_ROW_COUNT)), None)):
                continue
            line = reader.line_num + 1
            for row in reader:
                if row == [_END_MARKER]:
                    return
                if reader.line_num > line and any(_contains_rows(cell, delimiter, len(header)) for cell in row):
                    raise csv.Error("a quote that is not closed in this row includes the following rows")
                if any(cell.strip() for cell in row[len(header) :]):
                    raise InputError(
                        f"{table}, line {line}, has too many cells. Quote text that contains {delimiter!r}."
                    )
                if any(map(str.strip, row)) and row != header:
                    yield line, header, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{table}, line {line}, is not valid CSV: {error}. Check the quotes there.") from None
    raise NoHeaderError(f"{table} needs a header row that names {expected_columns}.")


def _contains_rows(cell: str, delimiter: str, column_count: int) -> bool:
    """Whether a multi-line cell extends to the end of the file, or has a line that looks like a row of its own."""
    rows = [[value.strip(' "') for value in line.split(delimiter)] for line in cell.split("\n")[1:]]
    return cell.endswith(_END_MARKER) or any(
        any(value.lower().endswith(IMAGE_SUFFIXES) for value in row) or (len(row) == column_count and " " not in row[0])
        for row in rows
    )


def _parse_json_lines(
    table: Path, text: str, is_header: Callable[[Sequence[str]], bool], expected_columns: str
) -> Iterator[TableRecord]:
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            try:
                record = json.loads(content)
            except ValueError as error:
                raise InputError(f"{table}, line {line}, is not JSON: {get_first_line(error)}.") from None
            if not isinstance(record, dict) or not is_header(list(record)):
                raise NoHeaderError(
                    f"{table}, line {line}, must be an object with {expected_columns.replace('columns', 'keys')}."
                )
            yield line, list(record), list(record.values())
