"""Parquet in the Hugging Face layout: `image` is a struct of a file's bytes and name, and `label` a ClassLabel."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import RawIOBase
from pathlib import Path
from typing import Any

import numpy as np

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.conditions import SpatialCondition
from cgan_data.formats.common.partition import Shard, build_raw_dataset
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import PROBABILITIES, SYNTHETIC, Chunk, Layout
from cgan_data.formats.tables.label_table import select_column
from cgan_data.images.encoding import format_file_stem
from cgan_data.images.image_file import ImageFile, ImageFiles
from cgan_data.structure.file_tree import FileTree
from cgan_data.structure.split_names import Split, merge_splits, parse_split_column
from cgan_data.structure.splits import assign_shard_splits

NAME = "data/{split}-{part:05}-of-{parts:05}.parquet"
ENCODED = True

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")
_READ_BATCH_SIZE = 64
_ROW_GROUP_BYTES = 4 * 2**20  # A reader loads a row group at a time.


def find_files(tree: FileTree) -> list[str]:
    """Beside image files, a Parquet file without an image column is not the dataset."""
    paths = tree.find_files((".parquet",))
    return [path for path in paths if not tree.images or _find_image_columns(_read_schema(tree.root / path))]


def read(tree: FileTree, paths: Sequence[str]) -> RawDataset:
    results = [_read_shard(tree, path, split) for path, split in assign_shard_splits(tree, paths).items()]
    class_lists = {names for shard, names in results if any(label not in (None, -1) for label in shard.labels)}
    if len(class_lists) > 1:
        raise InputError(f"The Parquet files in {tree.root} differ in their class names.")
    return build_raw_dataset(tree, [shard for shard, _ in results], classes=next(iter(class_lists), None) or None)


def _read_schema(file: Path) -> Any:
    from pyarrow import parquet

    with _translate_read_errors(file):
        return parquet.read_schema(file)


def _find_image_columns(schema: Any) -> list[str]:
    """Polars writes large_binary or binary_view where other libraries write binary."""
    import pyarrow as pa

    return [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary(), pa.binary_view())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _read_shard(tree: FileTree, path: str, file_split: Split) -> tuple[Shard, tuple[str, ...]]:
    """Return the records of one file, and the names of its ClassLabel feature if it has one."""
    import pyarrow as pa
    from pyarrow import parquet

    file = tree.root / path
    schema = _read_schema(file)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    image_columns = _find_image_columns(schema)
    label_columns = [name for name in schema.names if name.lower() in _LABEL_COLUMNS] or [
        name for name, feature in features.items() if "names" in feature and name in schema.names
    ]
    if not label_columns and (index := select_column(file, schema.names, "label")) is not None:
        label_columns = [schema.names[index]]
    if len(image_columns) != 1 or len(label_columns) > 1 or (not label_columns and file_split <= Split.TRAIN):
        raise InputError(
            f"{file} needs one column of image files and one named label. It has: {format_list(schema.names)}."
        )

    def read_column(name: str) -> list[Any]:
        with _translate_read_errors(file), parquet.ParquetFile(file) as table:
            return table.read([name]).column(0).to_pylist()

    def iterate_image_files() -> Iterator[ImageFile]:
        with _translate_read_errors(file), parquet.ParquetFile(file) as table:
            batches = table.iter_batches(_READ_BATCH_SIZE, columns=image_columns)
            for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
                yield ImageFile(f"{file}, row {row}", (cell["bytes"] if isinstance(cell, dict) else cell) or b"")

    def read_splits(name: str) -> list[Split] | None:
        names, cells = features.get(name, {}).get("names"), read_column(name)
        if names:
            cells = list(map(dict(enumerate(names)).get, cells))
        return parse_split_column(file, name, cells, is_legacy=False, allow_bare_flag=True)

    labels = read_column(label_columns[0]) if label_columns else [None] * parquet.read_metadata(file).num_rows
    if any(isinstance(label, list | dict) for label in labels):
        raise InputError(f"The column {label_columns[0]!r} of {file} must have one label per row, not a list.")
    other_columns = [
        field.name
        for field in schema
        if field.name not in (*image_columns, *label_columns)
        and not pa.types.is_nested(field.type)
        and not tree.is_legacy
    ]
    splits = merge_splits(len(labels), [[file_split] * len(labels), *map(read_splits, other_columns)])
    class_names = tuple(features.get(label_columns[0], {}).get("names", ())) if label_columns else ()
    has_marks = SYNTHETIC in schema.names and pa.types.is_boolean(schema.field(SYNTHETIC).type)
    is_synthetic = list(map(bool, read_column(SYNTHETIC))) if has_marks else None
    shard = Shard(ImageFiles(iterate_image_files), labels, splits, lambda index: f"{path}, row {index}", is_synthetic)
    return shard, class_names


@contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {get_first_line(error)}") from None


def write(file: RawIOBase, chunks: Iterable[Chunk], layout: Layout) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    condition, image_type = layout.condition, pa.struct({"bytes": pa.binary(), "path": pa.string()})
    float_list_feature = {"_type": "Sequence", "feature": {"_type": "Value", "dtype": "float32"}}
    feature: dict[str, Any]
    if condition is None:
        name, column_type, feature = "label", pa.int64(), {"_type": "ClassLabel", "names": list(layout.classes)}
    elif isinstance(condition, SpatialCondition):
        name, column_type, feature = condition.name, image_type, {"_type": "Image"}
    else:
        name, column_type, feature = condition.name, pa.list_(pa.float32()), float_list_feature
    class_count = len(layout.classes)
    extra_columns: dict[str, tuple[Any, Any]] = {
        SYNTHETIC: (pa.bool_(), {"_type": "Value", "dtype": "bool"}),
        PROBABILITIES: (pa.list_(pa.float32(), class_count), float_list_feature | {"length": class_count}),
    }
    columns = {"image": (image_type, {"_type": "Image"}), name: (column_type, feature)}
    columns |= {key: extra_columns[key] for key in layout.extra_fields}
    metadata = {"huggingface": json.dumps({"info": {"features": {key: pair[1] for key, pair in columns.items()}}})}
    schema = pa.schema({key: pair[0] for key, pair in columns.items()}, metadata)

    def build_image_column(files: list[bytes], group: list[Chunk], suffix: str) -> Any:
        names = [format_file_stem(index) + suffix for chunk in group for index in chunk.indices.tolist()]
        return pa.StructArray.from_arrays([pa.array(files, pa.binary()), pa.array(names)], fields=list(image_type))

    def build_condition_column(group: list[Chunk]) -> Any:
        if isinstance(condition, SpatialCondition):
            files = [content for chunk in group for content in chunk.condition_files]
            return build_image_column(files, group, condition.suffix)
        conditions = np.concatenate([chunk.conditions for chunk in group])
        return pa.array(list(conditions), column_type) if condition else conditions

    def build_extra_column(key: str, group: list[Chunk]) -> Any:
        values = np.concatenate([chunk.extra_fields[key] for chunk in group])
        return values if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    options = {"compression": "zstd", "use_dictionary": ["label"], "write_statistics": ["label"]}
    with parquet.ParquetWriter(file, schema, **options) as writer:
        for group in _split_into_row_groups(chunks):
            files = [content for chunk in group for content in chunk.files]
            arrays = [build_image_column(files, group, layout.suffix), build_condition_column(group)]
            arrays += [build_extra_column(key, group) for key in layout.extra_fields]
            writer.write_table(pa.table(arrays, schema=schema))


def _split_into_row_groups(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    group, byte_count = [], 0
    for chunk in chunks:
        group.append(chunk)
        if (byte_count := byte_count + chunk.pixels.nbytes) >= _ROW_GROUP_BYTES:
            yield group
            group, byte_count = [], 0
    if group:
        yield group
