"""Images with their input images or masks: two directories matched by file name, or side-by-side files."""

import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from cgan_base.errors import InputError, format_list
from cgan_data.conditions import ImageCondition, MaskCondition, SpatialCondition
from cgan_data.formats.common.partition import partition_records
from cgan_data.formats.common.raw_dataset import PLACEHOLDER_CLASSES, RawDataset, RawSplit
from cgan_data.formats.directories import resolve_rows
from cgan_data.formats.tables import label_table
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.structure.file_index import apply_row_splits
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.inventory import CONTAINER, FILE, IGNORED
from cgan_data.structure.split_names import Split, parse_split_name, split_words
from cgan_data.structure.splits import DirectoryRole, assign_directory_splits, assign_image_splits, get_directory

PAIR_DIRECTORY_NAMES = {condition.name: condition.directory_names for condition in (ImageCondition(), MaskCondition())}
"""The directories of the conditions and of the images, for each condition type that this format reads."""


def read(tree: FileTree, condition: SpatialCondition) -> RawDataset:
    if not tree.images:
        raise InputError(f"{tree.root} has no images.")
    names, roles = condition.directory_names, assign_directory_splits(tree, tree.images, ())
    splits = assign_image_splits(tree, tree.images, roles)
    has_train = any(role.split is Split.TRAIN for role in roles.values())
    splits = {path: Split.OUTSIDE if has_train and not split else split for path, split in splits.items()}
    sides = {directory: find_side(directory, names) for directory in roles}
    has_sides = any(sides[get_directory(path)] == names[0] for path in tree.images)
    if has_sides and names[1] in sides.values():
        condition_paths = _match_pairs(tree, splits, roles, sides, names)
    else:
        directories = {roles[get_directory(path)].components for path in splits if splits[path] <= Split.TRAIN}
        if not condition.allows_side_by_side or has_sides or len(directories) > 1:
            alternative = (
                ", or else only files with the input and the target side by side" * condition.allows_side_by_side
            )
            raise InputError(
                f"{tree.root} needs the directories {names[0]} and {names[1]}, with matching file names{alternative}."
            )
        condition_paths = {path: path for path in tree.images}
    paths = list(condition_paths)
    tree.inventory.accounted_paths.update(paths)
    splits = {path: splits[path] for path in paths}
    if not tree.is_legacy:
        tables = [
            replace(table, rows=[row._replace(label=None) for row in table.rows if row.split], requires_labels=False)
            for table in label_table.read_tables(tree)
        ]
        rows, row_paths = resolve_rows(tree, tables, paths)
        images_by_condition = {condition_path: path for path, condition_path in condition_paths.items()}
        splits = apply_row_splits(splits, rows, [images_by_condition.get(path, path) for path in row_paths])
    has_condition = [condition_path is not None for condition_path in condition_paths.values()]
    is_training, is_held_out = partition_records(tree, list(splits.values()), has_condition, paths.__getitem__, FILE)

    def make_split(mask: np.ndarray) -> RawSplit:
        images = list(map(tree.make_image_file, compress(paths, mask)))
        conditions = [tree.make_image_file(condition_paths[path] or path) for path in compress(paths, mask)]
        if not has_sides:
            images, conditions = (
                select_halves(images, not condition.swapped),
                select_halves(conditions, condition.swapped),
            )
        return RawSplit(ImageFiles(lambda: images), np.zeros(len(images), np.int64), ImageFiles(lambda: conditions))

    held_out = None if is_held_out is None else make_split(is_held_out)
    notes = () if has_sides else (describe_side_by_side(condition),)
    return RawDataset(PLACEHOLDER_CLASSES, make_split(is_training), held_out, notes)


def describe_side_by_side(condition: SpatialCondition) -> str:
    return f"Each file is read as a pair, with the input on the {'right' if condition.swapped else 'left'}"


def find_side(directory: str, names: Sequence[str]) -> str | None:
    """A side is a directory of conditions or of images, such as Masks/ or train_masks/.

    Return the one of `names` that the innermost matching component of `directory` contains.
    """
    return next(filter(None, (_parse_side(component, names) for component in directory.split("/")[::-1])), None)


def _parse_side(component: str, names: Sequence[str]) -> str | None:
    words = split_words(component) if parse_split_name(component) else [component.lower()]
    return next((name for name in names if name in words or f"{name}s" in words), None)


def select_halves(image_files: Sequence[ImageFile], is_right: bool) -> list[ImageFile]:
    return [image_file._replace(half=int(is_right)) for image_file in image_files]


def _match_pairs(
    tree: FileTree,
    splits: Mapping[str, Split],
    roles: Mapping[str, DirectoryRole],
    sides: Mapping[str, str | None],
    names: tuple[str, str],
) -> dict[str, str | None]:
    """Map each image to its condition: the file with the same split and path, in any case and file format.

    A held-out split with only one side, such as test images without masks, maps to None.
    """
    components = {
        directory: [name for name in role.components if not _parse_side(name, names)]
        for directory, role in roles.items()
    }
    paths_by_side: dict[str, dict[tuple[Split, str], str]] = {name: {} for name in names}
    for path, split in splits.items():
        directory, _, file_name = path.rpartition("/")
        if (side := sides[directory]) is None:
            tree.inventory.add_files(IGNORED, f"outside the directories {names[0]} and {names[1]}", [path])
            continue
        stem = unicodedata.normalize("NFC", "/".join([*components[directory], posixpath.splitext(file_name)[0]]))
        if (other_path := paths_by_side[side].setdefault((split, stem.casefold()), path)) != path:
            raise InputError(f"{other_path} and {path} in {tree.root} have the same name, so their pair is ambiguous.")
    conditions, images = paths_by_side.values()
    paired_splits = {split for split, _ in conditions} & {split for split, _ in images} | {Split.NONE, Split.TRAIN}
    unpaired_paths = {
        key: path for key, path in (conditions | images).items() if (key in conditions) != (key in images)
    }
    if invalid_paths := sorted(path for (split, _), path in unpaired_paths.items() if split in paired_splits):
        raise InputError(
            f"These files in {tree.root} have no matching file of the same name and split: "
            f"{format_list(invalid_paths, 100)}."
        )
    tree.inventory.add_files(
        CONTAINER, f"{names[0]} of a pair", (conditions[key] for key in conditions if key in images)
    )
    return {path: conditions.get(key) for key, path in images.items()} | dict.fromkeys(unpaired_paths.values())
