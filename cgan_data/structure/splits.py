"""Assigns a split to each path. A name counts as a split only in the context of its siblings."""

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cgan_base.errors import InputError, format_list
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.split_names import LEGACY_NAMES, Split, parse_split_name, split_words


class DirectoryRole(NamedTuple):
    split: Split
    components: tuple[str, ...]
    """The path without its split directories."""
    split_parent: str | None = None
    """The directory that contains the outermost split directory."""


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_stem(path: str) -> str:
    return posixpath.splitext(path.rpartition("/")[2])[0]


def assign_directory_splits(
    tree: FileTree, paths: Iterable[str], class_directories: Collection[str] | None
) -> dict[str, DirectoryRole]:
    """Return the role of every directory above `paths`.

    If a table gives the labels, `class_directories` are the directories that it shows to be classes, and any other
    possible split is a split. If it is None, a directory that may be either raises `InputError`.
    """
    children: dict[str, set[str]] = {}
    for directory in set(map(get_directory, paths)):
        while directory:
            directory, _, name = directory.rpartition("/")
            children.setdefault(directory, set()).add(name)
    split_qualifiers = {
        qualifier for names in children.values() for qualifier in _find_paired_qualifiers(names) if qualifier
    }
    roles = {"": DirectoryRole(Split.NONE, ())}
    for parent in sorted(children):
        role, child_paths = roles[parent], {name: posixpath.join(parent, name) for name in sorted(children[parent])}
        is_nested = {name: path in children for name, path in child_paths.items()}
        if tree.is_legacy:
            splits = {} if parent else _select_legacy_splits(is_nested, class_directories is None)
        else:
            class_names = {name for name, path in child_paths.items() if path in (class_directories or ())}
            candidates = _find_candidates(role.split, is_nested, split_qualifiers, class_names)
            splits = (
                candidates
                if class_directories is not None
                else _select_splits(tree.root / parent, role.split, is_nested, candidates)
            )
        qualifiers = _get_distinguishing_qualifiers(splits)
        for name, path in child_paths.items():
            if name in splits:
                split_parent = parent if role.split_parent is None else role.split_parent
                components = (*role.components, qualifiers[name]) if name in qualifiers else role.components
                roles[path] = DirectoryRole(max(role.split, splits[name]), components, split_parent)
            else:
                roles[path] = role._replace(components=(*role.components, name))
    return roles


def _get_distinguishing_qualifiers(splits: Mapping[str, Split]) -> dict[str, str]:
    """If training directories differ in their qualifiers, like cat_train and dog_train, those stay in the path."""
    qualifiers = {name: "_".join(parsed.qualifier) for name in splits if (parsed := parse_split_name(name))}
    training_qualifiers = {qualifier for name, qualifier in qualifiers.items() if splits[name] is Split.TRAIN}
    return {name: text for name, text in qualifiers.items() if text} if len(training_qualifiers) > 1 else {}


def _find_paired_qualifiers(names: Iterable[str]) -> set[tuple[str, ...]]:
    """Return the qualifiers that both a training name and another split name have, as in cars_train and cars_test."""
    parsed = list(filter(None, map(parse_split_name, names)))
    training_qualifiers = {name.qualifier for name in parsed if name.split is Split.TRAIN}
    return training_qualifiers & {name.qualifier for name in parsed if name.split is not Split.TRAIN}


def _find_candidates(
    parent_split: Split,
    is_nested: Mapping[str, bool],
    split_qualifiers: set[tuple[str, ...]],
    class_names: Collection[str],
) -> dict[str, Split]:
    """Return the sibling directories that may be splits. `is_nested` tells for each whether it has subdirectories."""
    lowercase_names = set(map(str.lower, is_nested))
    parsed = {
        name: split_name
        for name in is_nested
        if (split_name := parse_split_name(name))
        and name not in class_names
        and f"in{name.lower()}" not in lowercase_names  # The classes `valid` and `invalid`.
        and not (split_name.split is Split.TRAIN and parent_split > Split.TRAIN and not split_name.qualifier)
    }
    paired_qualifiers = _find_paired_qualifiers(parsed)
    sides = {name.split is Split.TRAIN for name in parsed.values()}
    exact_sides = {name.split is Split.TRAIN for name in parsed.values() if name.is_exact}
    candidates = {}
    for name, (split, qualifier, is_exact) in parsed.items():
        is_paired = qualifier in paired_qualifiers or qualifier in split_qualifiers
        # Without a counterpart of the same name, like train and my_final_test, the context must leave little doubt.
        is_opposite = (len(sides) == 2 and len(parsed) == len(is_nested)) or (
            is_nested[name] and (split is not Split.TRAIN) in exact_sides
        )
        if is_exact or is_paired or (is_opposite and not parent_split):
            candidates[name] = split
    return candidates


def _select_splits(
    parent: Path, parent_split: Split, is_nested: Mapping[str, bool], candidates: dict[str, Split]
) -> dict[str, Split]:
    """Decide whether the `candidates` are splits or classes, when directories give the labels."""
    if not (other_names := [name for name in is_nested if name not in candidates]):
        return candidates
    unlabeled: dict[str, Split] = {name: split for name, split in candidates.items() if split is Split.UNLABELED}
    names = [name for name in candidates if name not in unlabeled]
    has_held_out = any(candidates[name] is not Split.TRAIN for name in names)
    has_nested = any(is_nested[name] for name in names)
    if has_held_out and has_nested:
        return candidates
    if parent_split or not (has_held_out or has_nested):
        return unlabeled
    raise InputError(
        f"In {parent}, {format_list(names)} may be a split, or a class like {format_list(other_names, 3)}. "
        "If it is a split, put each split's images in SPLIT/CLASS/ and move other directories away. If it is a class, "
        "rename it, or move all class directories into a new directory named train."
    )


def _select_legacy_splits(is_nested: Mapping[str, bool], needs_classes: bool) -> dict[str, Split]:
    splits = {name: LEGACY_NAMES.get(name.lower()) for name in is_nested if is_nested[name] or not needs_classes}
    return {name: split for name, split in splits.items() if split}


def assign_image_splits(tree: FileTree, paths: Sequence[str], roles: Mapping[str, DirectoryRole]) -> dict[str, Split]:
    """Return each image's split: that of its directory, or of its name if all files there are named like `test_1`."""
    splits = {path: roles[get_directory(path)].split for path in paths}
    unsplit_paths: dict[str, list[str]] = {}
    for path in () if tree.is_legacy else paths:
        if not splits[path]:
            unsplit_paths.setdefault(get_directory(path), []).append(path)
    for siblings in unsplit_paths.values():
        if all(parse_split_name(get_stem(path)) for path in siblings):
            names = {path: name for path in siblings if (name := parse_split_name(get_stem(path)))}
            train_qualifiers = {name.qualifier for name in names.values() if name.split is Split.TRAIN}
            splits |= {path: name.split for path, name in names.items() if name.qualifier in train_qualifiers}
    return splits


def assign_container_splits(tree: FileTree, paths: Sequence[str]) -> dict[str, Split]:
    """Return the split of each shard or table, from any component of its path. A file given alone has none."""
    if tree.is_single_file:
        return dict.fromkeys(paths, Split.NONE)
    # A prefix that all paths share is the dataset's name, as in blood_test-train.tar, unless only it names a split.
    words = {path: split_words(path.replace("/", " slash ")) for path in paths}
    for start in (len(posixpath.commonprefix(list(words.values()))), 0):
        names = {
            path: list(filter(None, map(parse_split_name, " ".join(words[path][start:-1]).split("slash"))))
            for path in paths
        }
        if any(names.values()):
            break
    has_train = any(name.split is Split.TRAIN for path in paths for name in names[path])
    return {
        path: max((name.split for name in names[path] if name.is_exact or has_train), default=Split.NONE)
        for path in paths
    }


def assign_shard_splits(tree: FileTree, paths: Sequence[str]) -> dict[str, Split]:
    """Like `assign_container_splits`, for shards that must all belong to one dataset."""
    splits = assign_container_splits(tree, paths)
    directories = {"/".join(name for name in path.split("/")[:-1] if not parse_split_name(name)) for path in paths}
    if len(directories) > 1:
        raise InputError(
            f"{tree.root} has shards in several directories, which may be different datasets or configs: "
            f"{format_list(sorted(directory or '.' for directory in directories))}. Give one of these directories, or "
            "move the shards into one."
        )
    has_train = Split.TRAIN in splits.values()
    return {path: Split.OUTSIDE if has_train and not split else split for path, split in splits.items()}
