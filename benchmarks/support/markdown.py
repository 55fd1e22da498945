"""Formats Markdown tables, and replaces the generated blocks of the docs.

A generated block is the text between `<!-- NAME -->` and `<!-- end -->`. `page` is relative to the repository root.
"""

import re

from tests.support.paths import ROOT


def format_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def format_table(header, rows):
    return "\n".join(format_row(*row) for row in (header, ["---"] * len(header), *rows))


def print_header(*columns):
    print(format_table(columns, []), flush=True)


def print_row(*cells):
    print(format_row(*cells), flush=True)


def _compile_block_pattern(name):
    return re.compile(rf"(<!-- {name} -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def read_block(page, name):
    return _compile_block_pattern(name).search((ROOT / page).read_text(encoding="utf-8"))[2].strip()


def read_table_rows(page, name):
    """Return the cells of the table in block `name`, without its header."""
    return [line[2:-2].split(" | ") for line in read_block(page, name).splitlines()[2:]]


def write_block(page, name, text):
    path = ROOT / page
    content, block_count = _compile_block_pattern(name).subn(
        lambda match: f"{match[1]}\n{text}\n\n{match[3]}", path.read_text(encoding="utf-8")
    )
    if block_count != 1:
        raise ValueError(f"{page} has {block_count} blocks named {name!r}, expected 1")
    path.write_text(content, encoding="utf-8")
