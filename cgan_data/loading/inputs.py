"""Reads the input images, masks or vectors that `--input PATH` passes to a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.conditions import Condition, SpatialCondition
from cgan_data.formats import npz, pairs
from cgan_data.formats.tables import label_table, vector_table
from cgan_data.images import decoding
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.images.parallel import map_image_files
from cgan_data.loading import condition_images, memmap
from cgan_data.structure.file_tree import list_files
from cgan_data.structure.splits import get_directory


@dataclass(frozen=True)
class LoadedInputs:
    array: np.ndarray
    """Validated, in the model's dtype and shape."""
    names: list[str]
    note: str | None = None


def read_inputs(
    input_path: str | PathLike[str], condition: Condition, threads: int, max_count: int | None = None
) -> LoadedInputs:
    """Read an .npy or .npz file, a table of vectors, or an image file or a directory of them in name order."""
    path = Path(input_path)
    if input_path == "" or not path.exists():
        raise InputError(f"{input_path} does not exist." if input_path else "The input's path is empty.")
    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        array = _read_array(path, condition)
    elif isinstance(condition, SpatialCondition):
        return _read_image_files(path, condition, threads, max_count)
    else:
        array = _read_table(path, condition)
    try:
        array = condition.validate(array)[:max_count]
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    if not len(array):
        raise InputError(f"{path} is empty.")
    return LoadedInputs(array, [f"{condition.name} {index}" for index in range(len(array))])


def _read_array(path: Path, condition: Condition) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        try:
            return np.lib.format.open_memmap(path, "r")
        except (EOFError, ValueError) as error:
            raise InputError(f"{path} is not a readable .npy of plain numbers: {get_first_line(error)}.") from None
    arrays = npz.load_arrays(path)
    key = npz.find_condition_key(arrays, condition) or (next(iter(arrays)) if len(arrays) == 1 else None)
    if key is None:
        raise InputError(f"{path} needs an array named {condition.array_names[0]}. It has: {format_list(arrays)}.")
    columns = condition.parse_column_names(arrays.get("columns", ()), arrays[key])
    return condition.select_columns(arrays[key], columns) if columns else arrays[key]


def _read_table(path: Path, condition: Condition) -> np.ndarray:
    tree = list_files(path)
    if len(tables := label_table.find_tables(tree)) > 1:
        raise InputError(f"{path} has several tables: {format_list(tables)}. Give the path of one.")
    if not tables:
        raise InputError(f"This model takes {condition}. Give a CSV or JSON Lines table, .npy or .npz, not {path}.")
    expected_headers = {name.partition("[")[0].casefold() for name in condition.columns}

    def is_header(cells: Sequence[str]) -> bool:
        return any(cell.strip().casefold() in expected_headers for cell in cells)

    table = vector_table.read_vectors(tree.root / tables[0], is_header, f"the columns {format_list(condition.columns)}")
    return condition.select_columns(table.values, table.columns)


def _list_image_files(path: Path, condition: Condition, max_count: int | None) -> list[ImageFile]:
    """If `path` is a paired dataset, list only its conditions."""
    condition_side, image_side = side_names = condition.directory_names
    tree = list_files(path)
    sides = {directory: pairs.find_side(directory, side_names) for directory in map(get_directory, tree.images)}
    roots = sorted({directory.partition("/")[0] for directory, side in sides.items() if side == condition_side})
    if roots and (len(roots) > 1 or pairs.find_side(roots[0], (condition_side,)) is None):
        raise InputError(f"{path} has several sets of inputs. Give one, such as {path / roots[0]}.")
    if not roots and image_side in sides.values():  # These are the targets, not the inputs.
        raise InputError(
            f"This model takes {condition}, but {path} has no directory {condition_side} beside {image_side}."
        )
    paths = [name for name in tree.images if not roots or sides[get_directory(name)] == condition_side]
    if not (image_files := list(map(tree.make_image_file, paths[:max_count]))):
        raise InputError(f"This model takes {condition}, but {path} has no images. Give image files, .npy or .npz.")
    return image_files


def _read_image_files(path: Path, condition: SpatialCondition, threads: int, max_count: int | None) -> LoadedInputs:
    image_files = _list_image_files(path, condition, max_count)
    (height, width), notes = condition.shape[:2], []
    (first_header,) = map_image_files(decoding.inspect_image, ImageFiles(lambda: image_files[:1]), 1, 1)
    if (
        condition.allows_side_by_side
        and not isinstance(first_header, str)
        and condition_images.have_same_aspect_ratio(first_header[0], (height, 2 * width))
    ):
        image_files = pairs.select_halves(image_files, condition.swapped)
        notes.append(f"{pairs.describe_side_by_side(condition)}.")
    array, resized_count = memmap.allocate_images(len(image_files), condition.shape, None), 0
    images = condition_images.decode_condition_images(condition, ImageFiles(lambda: image_files), len(array), threads)
    for index, image in enumerate(images):
        array[index] = condition_images.validate_condition_image(image, condition)
        resized_count += not isinstance(image, str) and image.original_size != (height, width)
    if resized_count:
        notes.append(f"{resized_count:,} of {len(array):,} inputs were resized to {width}x{height}.")
    return LoadedInputs(array, [Path(file.name).name for file in image_files], " ".join(notes) or None)
