"""Lists a dataset's files, without system files and cgan's own output."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

from platformdirs import user_cache_dir

from cgan_base.errors import InputError
from cgan_data.images.decoding import COMMON_SUFFIXES, SUFFIXES, UNSUPPORTED_FORMATS
from cgan_data.images.grid import is_image_grid
from cgan_data.images.image_file import ImageFile
from cgan_data.structure.file_types import IMAGE_SUFFIXES, get_suffix, has_image_signature
from cgan_data.structure.inventory import IGNORED, Inventory

RUN_MARKER_FILE = ".cgan-run"
"""The name of the marker file in each run directory."""
CGAN_OUTPUT = "written by cgan"

_SYSTEM_FILE = "hidden or system file"
_SYSTEM_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", "__MACOSX", "__pycache__")
GENERATED_NAME = re.compile(r"\d{9}(\.synthetic)?\.\w+")


@dataclass
class FileTree:
    root: Path
    """A directory. If the dataset is a single file, its parent."""
    paths: list[str] = field(default_factory=list)
    """Relative to `root`, with forward slashes. In each directory, sorted files precede sorted subdirectories."""
    directories: list[str] = field(default_factory=list)
    is_single_file: bool = False
    is_legacy: bool = False
    """Whether to read the structure as split rule version 1 did, so that a stored run gets its own images."""
    inventory: Inventory = field(default_factory=Inventory)

    @property
    def location(self) -> Path:
        return self.root / self.paths[0] if self.is_single_file else self.root

    @cached_property
    def images(self) -> list[str]:
        """Includes formats that cannot be decoded, so that decoding reports them, unless a converted copy exists."""
        if self.is_legacy:
            return self.find_files(COMMON_SUFFIXES)
        converted_stems = {posixpath.splitext(path)[0] for path in self.find_files(SUFFIXES)}

        def is_image(path: str) -> bool:
            stem, suffix = posixpath.splitext(path)
            if suffix.lower() in UNSUPPORTED_FORMATS:
                return stem not in converted_stems
            if not suffix[1:].isalpha() and suffix.lower() not in IMAGE_SUFFIXES:
                return has_image_signature(self.root / path)
            return suffix.lower() in SUFFIXES

        return list(filter(is_image, self.paths))

    def find_files(self, suffixes: tuple[str, ...]) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(suffixes)]

    def make_image_file(self, path: str) -> ImageFile:
        return ImageFile(os.path.normpath(os.path.join(self.root, path)))  # noqa: PTH118


def is_system_file(name: str, hidden: bool = True) -> bool:
    """Whether `name` is a system file or directory. With `hidden`, so is every name that starts with a dot."""
    return name in _SYSTEM_NAMES or name.startswith("." if hidden else "._")


def get_cache_directory() -> Path:
    return Path(os.path.abspath(os.environ.get("CGAN_CACHE") or user_cache_dir("cgan")))  # noqa: PTH100


def add_system_files(inventory: Inventory, root: Path, directory: Path) -> None:
    """Add the hidden and system files of `directory`, which is relative to `root`, to `inventory`."""
    for name in sorted(filter(is_system_file, (path.name for path in (root / directory).iterdir()))):
        inventory.add_files(IGNORED, _SYSTEM_FILE, _list_recursively(root, (directory / name).as_posix()))


def list_files(path: Path, is_legacy: bool = False) -> FileTree:
    """Symbolic links are followed, except those that form a cycle."""
    if not path.is_dir():
        return FileTree(path.parent, [path.name], is_single_file=True, is_legacy=is_legacy)
    tree, cache_directory = FileTree(path, is_legacy=is_legacy), get_cache_directory().resolve()

    def visit(prefix: str, ancestors: tuple[Path, ...]) -> None:
        with os.scandir(path / prefix) as iterator:
            entries = sorted((entry.is_dir(), entry.name) for entry in iterator)
        may_be_grid = True  # Reading every header would be slow: check a directory's first files and the default name.
        for is_directory, name in entries:
            child = prefix + name
            if is_system_file(name):
                tree.inventory.add_files(IGNORED, _SYSTEM_FILE, _list_recursively(path, child))
            elif not is_directory:
                if (may_be_grid or name.startswith("sheet")) and (may_be_grid := is_image_grid(path / child)):
                    tree.inventory.add_files(IGNORED, CGAN_OUTPUT, [child])
                else:
                    tree.paths.append(child)
            elif (real_path := (path / child).resolve()) == cache_directory or _is_cgan_output(path / child):
                tree.inventory.add_files(IGNORED, CGAN_OUTPUT, _list_recursively(path, child))
            elif real_path not in ancestors:
                path_count, ignored_count = len(tree.paths), len(tree.inventory.accounted_paths)
                visit(f"{child}/", (*ancestors, real_path))
                # A directory of only ignored files, such as one that holds runs, is not an empty class.
                if len(tree.paths) > path_count or len(tree.inventory.accounted_paths) == ignored_count:
                    tree.directories.append(child)

    visit("", (path.resolve(),))
    return tree


def _list_recursively(root: Path, path: str) -> list[str]:
    """Return `path` if it is a file, or else every file below it."""
    if not (root / path).is_dir():
        return [path]
    return [
        f"{prefix}/{name}"
        for directory, _, names in os.walk(root / path)
        for prefix in [Path(directory).relative_to(root).as_posix()]
        for name in sorted(names)
    ]


def _is_cgan_output(directory: Path) -> bool:
    """Whether `cgan train` or `cgan generate` wrote `directory`. Raises if ignoring it would hide other images."""
    if (directory / RUN_MARKER_FILE).exists():
        return True
    is_generated = any(directory.glob(".cgan-*.plan"))
    with suppress(OSError), (directory / "manifest.json").open("rb") as file:
        is_generated |= b'"cgan_manifest"' in file.read(4096)
    for path in chain.from_iterable(map(directory.glob, ("*/*", "train/*/*", "test/*/*"))) if is_generated else ():
        is_image = (
            get_suffix(path.name) in IMAGE_SUFFIXES
            and not is_system_file(path.name)
            and not is_system_file(path.parent.name)
        )
        if is_image and not GENERATED_NAME.fullmatch(path.name) and not is_image_grid(path):
            raise InputError(
                f"{directory} is the output of `cgan generate`, but also contains {path}. To ignore the generated "
                "images, move the others out of it. To train on both, delete its manifest.json."
            )
    return is_generated
