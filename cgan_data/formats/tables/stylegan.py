"""StyleGAN's layout: images, and `dataset.json` with {"labels": [[file, label], ...]}."""

import json
import posixpath

from cgan_base.errors import InputError, get_first_line
from cgan_data.structure.file_index import Row
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.split_names import Split


def find_files(tree: FileTree) -> list[str]:
    paths = [path for path in tree.find_files(("dataset.json",)) if posixpath.basename(path) == "dataset.json"]
    return [path for path in paths if tree.is_single_file or b'"labels"' in (tree.root / path).read_bytes()]


def read_rows(tree: FileTree, path: str) -> list[Row]:
    file = tree.root / path
    try:
        entries = json.loads(file.read_bytes())["labels"]
        if not entries:
            raise ValueError("it has no labels")
        if not all(isinstance(name, str) and isinstance(label, int | str) for name, label in entries):
            raise ValueError("a label must be one integer or string")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} must list [file, label] pairs under labels: {get_first_line(error)}.") from None
    return [Row(path, f"entry {index}", name, str(label), Split.NONE) for index, (name, label) in enumerate(entries, 1)]
