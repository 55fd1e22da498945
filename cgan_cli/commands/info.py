import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cgan_base.errors import InputError, format_list, make_printable
from cgan_cli.options import Json, SkipDamaged

_DATASET_SUFFIXES = (
    ".npz",
    ".zip",
    ".tar",
    ".tgz",
    ".gz",
    ".xz",
    ".bz2",
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
)


def info(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A checkpoint (.pt), a model file (.onnx or hf://OWNER/REPO/FILE), demo for the bundled model, or a "
            "dataset in any format that `cgan train` reads.",
        ),
    ],
    as_json: Json = False,
    card_path: Annotated[
        Path | None,
        typer.Option("--card", metavar="README.md", help="Also write a Hugging Face model card for a model file."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing --card file.")] = False,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Describe a checkpoint, a model file or a dataset.

    Prints the image shape and the classes, and a model's provenance, a checkpoint's settings or a dataset's image
    counts.
    """
    kind = _detect_kind(path)
    if card_path is not None:
        _validate_card_path(card_path, force, path, kind)
    elif force:
        raise InputError("--force applies only to --card.")
    if kind == "model":
        properties = _describe_model(path, card_path, as_json)
    else:
        properties = _describe_checkpoint(path) if kind == "checkpoint" else _describe_dataset(path, skip_damaged)
    if as_json:
        print(json.dumps(properties, indent=2))
    else:
        _print_properties(properties)


def _detect_kind(path: str) -> str:
    from cgan_data.loading.dataset import is_built_in
    from cgan_data.structure.file_types import describe_unsupported_container
    from cgan_serve.model_file.container import DEMO
    from cgan_serve.model_file.hub import is_hub_url

    if path in ("", DEMO) or is_hub_url(path):
        return "model"
    suffix = Path(path).suffix.lower()
    if Path(path).is_dir() or suffix in _DATASET_SUFFIXES or is_built_in(path) or describe_unsupported_container(path):
        return "dataset"
    return "checkpoint" if suffix in (".pt", ".pth", ".ckpt") else "model"


def _validate_card_path(card_path: Path, force: bool, path: str, kind: str) -> None:
    if kind != "model":
        raise InputError(f"--card requires a model file from `cgan export`, but {path} is a {kind}.")
    if card_path.suffix.lower() != ".md":  # A mistyped argument must not overwrite a model.
        raise InputError(f"--card must be a file name that ends in .md, such as README.md, not {card_path}.")
    if os.path.lexists(card_path) and not force:
        raise InputError(f"{card_path} already exists. Add --force to replace it.")


def _print_properties(properties: dict[str, Any]) -> None:
    from cgan_data.images.transforms import describe_shape
    from cgan_data.structure.inventory import InventoryEntry

    classes, counts = properties.pop("classes"), properties.pop("counts", None)
    inventory = [InventoryEntry(**entry) for entry in properties.pop("inventory", [])]
    for key, value in (properties | {"shape": describe_shape(properties["shape"]), "classes": len(classes)}).items():
        print(f"{key.replace('_', ' '):<16}{make_printable(_format_value(value))}")
    for label, name in enumerate(classes):
        print(f"{label:>14}  {make_printable(name)}" + (f"  ({counts[label]:,})" if counts else ""))
    for entry in inventory:
        print(entry)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_format_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return (
            "; ".join(map(_format_value, value)) if value and isinstance(value[0], dict) else f"[{format_list(value)}]"
        )
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _describe_model(path: str, card_path: Path | None, as_json: bool) -> dict[str, Any]:
    from cgan_base.atomic import write_file_atomically
    from cgan_serve.model_file.container import ModelFile
    from cgan_serve.model_file.model_card import render_model_card
    from cgan_serve.model_file.provenance import read_provenance

    model = ModelFile.read(path)
    provenance = read_provenance(model)
    if card_path is not None:
        write_file_atomically(card_path, render_model_card(model).encode())
        print(f"Wrote {card_path}. Add the license and a description of the training data.", file=sys.stderr)
    properties = {"kind": "model", "shape": model.metadata.shape, "bytes": len(model.content), "sha256": model.sha256}
    metadata = model.metadata.to_dict()
    if lineage := metadata.get("lineage"):  # The hashes can be megabytes of base64.
        metadata["lineage"] = {key: value for key, value in lineage.items() if key != "ancestor_hashes"}
    if as_json or provenance is None:
        return properties | metadata | {"provenance": provenance and provenance.to_dict()}
    metadata.pop("lineage", None)  # The provenance shows it.
    rows = provenance.describe()
    summary = {"provenance": f"{rows.pop('source')}, exported by {rows.pop('exported by')}"}
    return properties | metadata | summary | rows | {"counts": provenance.images_per_class}


def _describe_checkpoint(path: str) -> dict[str, Any]:
    from cgan_train.storage.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(Path(path))
    return {
        "kind": "checkpoint",
        **checkpoint.architecture.to_dict(),
        "parameters": sum(tensor.numel() for tensor in checkpoint.generator.parameters()),
        **checkpoint.run,
        "fingerprint": checkpoint.fingerprint,
        "classes": checkpoint.classes,
        "counts": checkpoint.images_per_class,
    }


def _describe_dataset(path: str, skip_damaged: bool) -> dict[str, Any]:
    from cgan_data.loading.dataset import load_dataset
    from cgan_data.structure.inventory import IGNORED, UNLABELLED

    data = load_dataset(path, skip_damaged=skip_damaged)
    return {
        "kind": "data",
        "shape": data.shape,
        "training_images": len(data.labels),
        "held_out": data.other_split_count,
        **{
            role: sum(entry.item_count for entry in data.inventory if entry.role == role)
            for role in (UNLABELLED, IGNORED)
        },
        "resized": data.resized_count,
        **({"notes": ". ".join(data.notes)} if data.notes else {}),
        "fingerprint": data.fingerprint,
        "classes": data.classes,
        "counts": data.counts,
        "inventory": [entry._asdict() for entry in data.inventory],
    }
