"""Lays out the report for a terminal."""

import textwrap

from cgan_eval.report.findings import list_findings, split_recommendation
from cgan_eval.report.table import Table
from cgan_eval.report.tables import build_tables
from cgan_eval.scores import AnyScores, Scores

_NOTE_WIDTH = 110


def format_scores(scores: AnyScores) -> str:
    """Return any recommendation, the findings of the check, and the tables."""
    sections = ["\n".join(list_findings(scores)), *map(_format_table, build_tables(scores))]
    if isinstance(scores, Scores):
        headline, details = split_recommendation(scores)
        sections.insert(0, f"Recommendation: {headline}\n{textwrap.indent(textwrap.fill(details, _NOTE_WIDTH), '  ')}")
    return "\n\n".join(sections)


def _format_table(table: Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    row_lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note_lines = [
        textwrap.fill(note, _NOTE_WIDTH, initial_indent="  ", subsequent_indent="    ") for note in table.notes
    ]
    return "\n".join([table.title, *row_lines, "", *note_lines]).rstrip()
