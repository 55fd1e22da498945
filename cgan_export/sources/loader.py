"""Loads the generator to export from a cgan checkpoint, another project's checkpoint, or the caller's own module."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from cgan_base.errors import InputError, format_list
from cgan_base.validation import validate_int
from cgan_data.classes import ClassSpec, rename_classes, resolve_class_names
from cgan_data.conditions import Condition, LabelCondition
from cgan_export.sources import importers, user_module
from cgan_export.sources.batch_norm_statistics import measure_missing_statistics, validate_normal_noise
from cgan_export.sources.importers.assembly import AssumedSettings, ImportOverrides
from cgan_export.sources.input_adapter import InputAdapter, Probe, detect_input_format, get_parameter_names
from cgan_export.sources.provenance import make_checkpoint_provenance, make_provenance
from cgan_export.tracing.freeze import make_eval_copy
from cgan_export.tracing.module_state import StatelessModule, find_mutated_tensors, get_state_tensors
from cgan_serve.model_file.metadata import NORMAL, Noise
from cgan_serve.model_file.provenance import MODULE_SOURCE, Provenance
from cgan_train.storage.checkpoint import Checkpoint, is_checkpoint
from cgan_train.storage.restricted_pickle import Placeholder
from cgan_train.storage.safe_load import TensorFile, read_tensor_file


@dataclass(frozen=True, kw_only=True)
class Source:
    """A loaded generator, with the values that the model's metadata and the export report need."""

    generator: nn.Module
    """A private copy in eval mode. It takes z [N, z_dim] and a batch of `input_condition`."""
    z_dim: int
    classes: tuple[str, ...]
    provenance: Provenance
    range: str | None = "tanh"
    """None if it must be detected from the output."""
    noise: Noise = field(default_factory=Noise)
    condition: Condition | None = None
    """In the stored form, which is None for a label."""
    fingerprint: str | None = None
    split_rule: dict[str, Any] | None = None
    lineage: dict[str, Any] | None = None
    probe: Probe | None = None
    """The inputs on which the output must be shown to depend on z and the label."""
    warnings: tuple[str, ...] = ()
    description: str | None = None
    assumed: AssumedSettings | None = None

    @property
    def input_condition(self) -> Condition:
        """The generator's second input, also when it is the label."""
        return self.condition or LabelCondition(class_count=len(self.classes))


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The arguments of `export` that describe the generator."""

    z_dim: int | None
    classes: ClassSpec | None
    range: str | None
    noise: str | None
    arguments: str | None
    module: str | None
    entry: str | None
    overrides: ImportOverrides
    force: bool


def load_source(module_or_path: nn.Module | Path, options: SourceOptions) -> Source:
    if isinstance(module_or_path, nn.Module):
        if options.module or options.entry:
            raise InputError("module and entry apply only if source is a weights file, but source is a module.")
        source = _load_module(module_or_path, options)
    else:
        source = _load_file(module_or_path, options)
    overrides = options.overrides
    names = [item.name for item in fields(AssumedSettings) if getattr(overrides, item.name)]
    if names and source.assumed is None:
        settings = format_list(f"{name}={getattr(overrides, name)} (--{name})" for name in names)
        raise InputError(
            f"Remove {settings}. Such settings apply only to StudioGAN, BigGAN and mimicry checkpoints, "
            "which do not store them."
        )
    truncation = None if overrides.truncation == math.inf else overrides.truncation
    return replace(source, noise=replace(source.noise, truncation=truncation))


def _load_module(module: nn.Module, options: SourceOptions) -> Source:
    if options.z_dim is None or options.classes is None:
        raise InputError("Exporting a module requires path, z_dim and classes.")
    class_names, z_dim = resolve_class_names(options.classes), validate_int("z_dim", options.z_dim, 1)
    noise = Noise(distribution=options.noise or NORMAL)
    probe = Probe(z_dim, len(class_names), noise)
    generator = _adapt_module(module, probe, options.arguments)
    warnings: tuple[str, ...] = ()
    if probe.run(generator) is not None:  # Otherwise verification reports why it fails.
        if options.noise is None:
            validate_normal_noise(generator, z_dim, len(class_names))
        warnings = _complete_statistics(generator, z_dim, len(class_names), noise)
    return Source(
        generator=generator,
        z_dim=z_dim,
        classes=class_names,
        provenance=make_provenance(MODULE_SOURCE),
        range=options.range,
        noise=noise,
        probe=None if options.force else probe,
        warnings=warnings,
        description=f"{type(module).__name__}, which takes {generator.input_format}",
    )


def _adapt_module(module: nn.Module, probe: Probe, arguments: str | None) -> InputAdapter:
    """Return an eval copy that takes z [N, D] and label [N], and that no call modifies."""
    module = make_eval_copy(module)
    stateless = StatelessModule(module, get_state_tensors(module))
    input_format = detect_input_format(stateless, get_parameter_names(module), probe, arguments)
    adapter = InputAdapter(stateless, probe.class_count, input_format)
    if probe.run(adapter) is not None:
        mutated_names = find_mutated_tensors(module, *adapter.convert_inputs(*probe.inputs))
        adapter.generator = StatelessModule(module, mutated_names) if mutated_names else module
    return adapter.eval()


def _complete_statistics(generator: nn.Module, z_dim: int, class_count: int, noise: Noise) -> tuple[str, ...]:
    """Measure the batch norm statistics that `generator` lacks, and return a warning if there were any."""
    if not (layer_names := measure_missing_statistics(generator, z_dim, class_count, noise)):
        return ()
    return (
        f"The batch norm statistics of {format_list(layer_names, 4)} were never accumulated. Export measured them, "
        f"with {noise.distribution} noise and equally frequent classes.",
    )


def _load_file(path: Path, options: SourceOptions) -> Source:
    file = read_tensor_file(path)
    content = file.content
    if isinstance(content, Placeholder) and not content:
        raise InputError(
            f"{path} contains a pickled {content.name} object, and loading it would execute its code. "
            "Save the generator's state_dict() instead."
        )
    if options.module is not None:
        if options.z_dim is None or options.classes is None:
            raise InputError("--module requires --z-dim and --classes.")
        module = user_module.build_module(options.module)
        entry = user_module.load_weights(module, path, content, options.entry)
        source = _load_module(module, options)
        return replace(source, description=f"{source.description}, with the weights in {entry}") if entry else source
    for name in ("entry", "noise", "arguments"):
        if getattr(options, name) is not None:
            raise InputError(f"--{name} requires --module.")
    load = _load_cgan_checkpoint if is_checkpoint(content) else _load_third_party_checkpoint
    source = load(file, options)
    if options.z_dim not in (None, source.z_dim) or options.range not in (None, "tanh"):
        raise InputError(f"{path} has z_dim={source.z_dim} and range=tanh. Remove --z-dim and --range.")
    return source


def _load_cgan_checkpoint(file: TensorFile, options: SourceOptions) -> Source:
    path = file.path
    checkpoint = Checkpoint.from_content(path, file.require_plain_content())
    warnings = []
    if checkpoint.collapse_message:
        if not options.force:
            raise InputError(f"{path}: {checkpoint.collapse_message} Train again, or add --force to export it anyway.")
        warnings.append(checkpoint.collapse_message)
    if checkpoint.progress < 1:
        warnings.append(
            f"The run is unfinished: it is at step {checkpoint.run.get('step')}, "
            f"{math.floor(100 * checkpoint.progress)}% of its budget."
            + (" Repeat the train command to resume it." if checkpoint.training else "")
        )
    condition = checkpoint.architecture.condition
    if condition and options.classes is not None:
        raise InputError(f"{path} has no classes, because its generator takes {condition}. Remove --classes.")
    return Source(
        generator=make_eval_copy(checkpoint.generator),
        z_dim=checkpoint.architecture.z_dim,
        classes=rename_classes(checkpoint.classes, options.classes),
        provenance=make_checkpoint_provenance(checkpoint),
        condition=condition,
        fingerprint=checkpoint.fingerprint,
        split_rule=checkpoint.split_rule,
        lineage=checkpoint.lineage.to_dict(),
        warnings=tuple(warnings),
    )


def _load_third_party_checkpoint(file: TensorFile, options: SourceOptions) -> Source:
    class_count = None if options.classes is None else len(resolve_class_names(options.classes))
    imported = importers.import_checkpoint(file.path, file.content, replace(options.overrides, class_count=class_count))
    generator, architecture = imported.generator.eval().requires_grad_(False), imported.architecture
    return Source(
        generator=generator,
        z_dim=architecture.z_dim,
        warnings=_complete_statistics(generator, architecture.z_dim, architecture.classes, imported.noise),
        classes=rename_classes(resolve_class_names(architecture.classes), options.classes),
        provenance=make_provenance(imported.project),
        noise=imported.noise,
        description=imported.description,
        assumed=imported.assumed,
    )
