"""Infers each image's class from the directory tree, or else from the file names."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cgan_base.errors import InputError, format_list
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.file_types import TEXT_SUFFIXES
from cgan_data.structure.split_names import Split, is_generic_name, parse_split_name
from cgan_data.structure.splits import (
    DirectoryRole,
    assign_directory_splits,
    assign_image_splits,
    get_directory,
    get_stem,
)

Components = tuple[str, ...]

_CLASS_IN_NAME = re.compile(r"(\D*[^\W\d_]|.*[^\W_](?=[._ -]))[._ -]*\(?\d+\)?|\d+[._ -]+([^\W\d_]\D*)")
_CAMERA_PREFIX = re.compile(r"(?i)(img|image|_?dsc[nf]?|pxl|dji|gopr|p|frame|scan|screenshot|whatsapp)([\W\d_].*)?")
_BATCH_NAME = re.compile(r"(?i)(19|20)\d\d([\W_]?\d\d){0,2}|(batch|part|session|day|video|clip|scan)[\W_]?\d+")
_MIN_NAMED_FRACTION, _MAX_OUTSIDE_FRACTION = 0.9, 0.1


class ClassLayout(NamedTuple):
    splits: dict[str, Split]
    labels: dict[str, str]
    """By image path. Images without a class are absent."""
    class_count: int
    """Of the training split."""
    is_from_file_names: bool = False


def infer_class_layout(tree: FileTree) -> ClassLayout:
    """The classes are the first level of directories, other than splits, at which the training images diverge."""
    roles = assign_directory_splits(tree, tree.images, None)
    image_counts = Counter(map(get_directory, tree.images))
    roles |= _mark_outside_directories(tree, roles, image_counts)
    splits = assign_image_splits(tree, tree.images, roles)
    training_counts: Counter[Components] = Counter()
    for directory, count in image_counts.items():
        if roles[directory].split <= Split.TRAIN:
            training_counts[roles[directory].components] += count
    wrapper = () if tree.is_legacy else _find_wrapper(training_counts)
    depth = len(wrapper)
    classes = {components[depth] for components in training_counts if len(components) > depth}
    if len(classes) < 2 and not tree.is_legacy and (labels := _infer_classes_from_names(tree, splits, roles)):
        class_count = len({label for path, label in labels.items() if splits[path] <= Split.TRAIN})
        return ClassLayout(splits, labels, class_count, is_from_file_names=True)
    if not tree.is_legacy:
        _validate_class_level(tree, [components[depth:] for components in training_counts], roles, wrapper)

    def find_label(role: DirectoryRole) -> str | None:
        components = role.components[depth:] if role.components[:depth] == wrapper else role.components
        if role.split <= Split.TRAIN or tree.is_legacy:
            return components[0] if len(role.components) > depth and components[0] in classes else None
        # A held-out split may have other wrapper directories, or only one such as test/images.
        names = [name for name in components if name not in wrapper and not _is_placeholder(name)]
        return find_known_class(components, classes) or next(iter(names), None)

    directory_labels = {directory: find_label(roles[directory]) for directory in image_counts}
    if invalid_names := [name for name in classes if name != os.fsencode(name).decode(errors="replace")]:
        raise InputError(f"The directory name {invalid_names[0]!a} in {tree.root} is not UTF-8. Rename it.")
    labels = {path: label for path in tree.images if (label := directory_labels[get_directory(path)])}
    return ClassLayout(splits, labels, len(classes))


def find_known_class(components: Sequence[str], classes: Collection[str]) -> str | None:
    return next((name for name in components if name in classes), None)


def _is_placeholder(name: str) -> bool:
    return (
        is_generic_name(name) or name.lower() == "unknown" or bool((split := parse_split_name(name)) and split.is_exact)
    )


def _mark_outside_directories(
    tree: FileTree, roles: Mapping[str, DirectoryRole], image_counts: Mapping[str, int]
) -> dict[str, DirectoryRole]:
    """Return the directories that have no split although the training split is explicit.

    With several training directories, as in CLASS/train, a class without any split directory is still a class.
    """
    parents = {role.split_parent or "" for role in roles.values() if role.split is Split.TRAIN}
    unsplit = [directory for directory in image_counts if not roles[directory].split]

    def is_beside_split(directory: str) -> bool:
        return directory in parents or (bool(directory) and is_beside_split(get_directory(directory)))

    if len(parents) == 1:
        distant = [directory for directory in unsplit if directory and not is_beside_split(directory)]
        training_count = sum(
            count for directory, count in image_counts.items() if roles[directory].split is Split.TRAIN
        )
        if sum(image_counts[directory] for directory in distant) > _MAX_OUTSIDE_FRACTION * training_count:
            parent = tree.root / min(parents)
            raise InputError(
                f"{parent} has split directories, but {format_list(distant, 3)} has none. If {parent} is the dataset, "
                "give that path. If it is one class among others, give every class a train directory."
            )
    return {
        directory: roles[directory]._replace(split=Split.OUTSIDE)
        for directory in unsplit
        if len(parents) == 1 or is_beside_split(directory)
    }


def _find_wrapper(image_counts: Mapping[Components, int]) -> Components:
    """Descend while there is one subdirectory and most of its images are in subdirectories of its own."""
    wrapper: Components = ()
    while True:
        depth = len(wrapper)
        below = {components: count for components, count in image_counts.items() if len(components) > depth}
        children = {components[: depth + 1] for components in below}
        if len(children) != 1 or 2 * below.get(child := children.pop(), 0) >= sum(below.values()):
            return wrapper
        wrapper = child


def _validate_class_level(
    tree: FileTree, training_directories: Sequence[Components], roles: Mapping[str, DirectoryRole], wrapper: Components
) -> None:
    """Raise if the next level of directories may be the classes instead, or if a class directory has no image."""
    subdirectories: dict[str, set[str]] = {}
    for components in filter(None, training_directories):
        subdirectories.setdefault(components[0], set()).update(components[1:2])
    occurrences = Counter(name for names in subdirectories.values() for name in names) + Counter(list(subdirectories))
    for name, names in subdirectories.items():
        repeated = sorted(child for child in names if occurrences[child] > 1 and not _BATCH_NAME.fullmatch(child))
        if len(subdirectories) > 1 and (len(repeated) > 1 or (len(names) > 1 and is_generic_name(name))):
            raise InputError(
                f"The classes of {tree.root} may be {format_list(sorted(subdirectories), 4)}, or else the "
                f"subdirectories {format_list(repeated or sorted(names), 4)} of {name}. For the former, move each "
                f"class's images out of its subdirectories. For the latter, give the path of one directory such as "
                f"{name}. A table labels.csv with the columns file and label can select either."
            )

    class_parents = {
        get_directory(directory)
        for directory, role in roles.items()
        if directory and role.split <= Split.TRAIN and len(role.components) == len(wrapper) + 1
        if len(roles[get_directory(directory)].components) == len(wrapper)
    }
    imageless = [path for path in tree.directories if path not in roles and get_directory(path) in class_parents]
    for directory in imageless if len(subdirectories) > 1 else ():
        paths = [path for path in tree.paths if path.startswith(f"{directory}/")]
        is_annotations = paths and all(path.lower().endswith(TEXT_SUFFIXES) for path in paths)
        if not is_annotations and not _is_placeholder(directory.rpartition("/")[2]):
            raise InputError(
                f"No training images were found for the class directory {tree.root / directory}, which contains "
                f"{format_list(paths, 3) or 'no files'}. Add images to it, or move it away."
            )


def _infer_classes_from_names(
    tree: FileTree, splits: Mapping[str, Split], roles: Mapping[str, DirectoryRole]
) -> dict[str, str]:
    """Read names such as cat.1.jpg, great_dane_12.jpg and 007_cat.png. Return nothing unless classes recur."""
    labels = {}
    for path in tree.images:
        if (match := _CLASS_IN_NAME.fullmatch(get_stem(path))) and any(map(str.isalpha, label := match[1] or match[2])):
            labels[path] = label
    placeholders = {
        label for label in set(labels.values()) if _CAMERA_PREFIX.fullmatch(label) or is_generic_name(label)
    }
    training_paths = [path for path in tree.images if splits[path] <= Split.TRAIN]
    named_paths = [path for path in training_paths if path in labels and labels[path] not in placeholders]
    classes = {labels[path] for path in named_paths}
    if not 2 <= len(classes) <= len(named_paths) / 2 or len(named_paths) < _MIN_NAMED_FRACTION * len(training_paths):
        return {}
    directory = get_directory(named_paths[0])
    name = directory.rpartition("/")[2]
    if roles[directory].components[-1:] == (name,) and not is_generic_name(name):
        if roles[directory].split:
            return {}
        raise InputError(
            f"{tree.root / directory} may be one class, or its file names may give the classes "
            f"{format_list(sorted(classes), 4)}. For one class, move it into a new directory named train. "
            "For the classes in the file names, give its own path."
        )
    # In a split whose names contain no class, such as test/test_1.jpg, no prefix is a label.
    labeled_splits = {splits[path] for path, label in labels.items() if label in classes}
    return {
        path: label for path, label in labels.items() if splits[path] in labeled_splits and label not in placeholders
    }
