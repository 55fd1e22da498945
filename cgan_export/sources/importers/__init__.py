"""Identifies other projects' generator checkpoints by their keys, and loads them into cgan's own layers.

Each project's module defines its `NAME`, the `GENERATOR_PREFIXES` and `DISCRIMINATOR_PREFIXES` of its keys, a
description of its `SUPPORTED_MODELS`, and `import_generator(reader, overrides)`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from cgan_base.errors import InputError, format_list
from cgan_export.sources.importers import biggan_deep, biggan_pytorch, mimicry, studiogan
from cgan_export.sources.importers.assembly import ImportedGenerator, ImportOverrides
from cgan_export.sources.importers.state_dict import StateDictReader

PROJECTS = (studiogan, biggan_pytorch, mimicry, biggan_deep)

_WRAPPER_PREFIX = re.compile(r"^((module|_orig_mod)\.)+")  # Added by DataParallel and torch.compile.


def import_checkpoint(path: Path, content: object, overrides: ImportOverrides) -> ImportedGenerator:
    """Return the generator in `content`, which was read from `path`, or raise InputError if it is not supported."""
    tensors = _extract_state_dict(content)

    def has_prefix(prefixes: tuple[str, ...]) -> bool:
        return any(key.startswith(prefixes) for key in tensors)

    for project in PROJECTS:
        if has_prefix(project.DISCRIMINATOR_PREFIXES) and not has_prefix(project.GENERATOR_PREFIXES[:1]):
            raise InputError(f"{path} looks like a {project.NAME} discriminator. Export the generator's file instead.")
    for project in PROJECTS:
        if has_prefix(project.GENERATOR_PREFIXES):
            reader = StateDictReader(path, tensors, project.NAME, project.SUPPORTED_MODELS)
            with torch.device("meta"):
                imported = project.import_generator(reader, overrides)
            reader.validate_all_keys_used()
            return imported
    raise InputError(
        f"{path} is not a supported generator checkpoint: its keys ({format_list(tensors, 3) or 'none'}) do not match "
        f"{format_list(project.NAME for project in PROJECTS)} or `cgan train`. "
        "For your own generator, add --module FILE:CLASS."
    )


def _extract_state_dict(content: object) -> dict[str, object]:
    """Return the tensors by key, without any settings or metrics that were saved with them."""
    if not isinstance(content, Mapping):
        return {}
    state_dict = content.get("state_dict", content.get("model_state_dict", content))
    items = state_dict.items() if isinstance(state_dict, Mapping) else ()
    return {_WRAPPER_PREFIX.sub("", str(key)): value for key, value in items if isinstance(value, torch.Tensor)}
