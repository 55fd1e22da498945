"""The steps of an export: load, freeze, trace, rewrite, verify and write."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from torch import nn

from cgan_base.atomic import write_file_atomically
from cgan_base.errors import InputError, make_unknown_choice_error
from cgan_base.hardware import resolve_threads, validate_device
from cgan_data.classes import ClassSpec
from cgan_export import targets
from cgan_export.graph import finalize
from cgan_export.graph.editor import GraphEditor
from cgan_export.graph.memory_estimate import estimate_memory
from cgan_export.output_range import BLACK_LEVELS
from cgan_export.precision.fp16 import convert_to_fp16
from cgan_export.precision.int8 import quantize_convs
from cgan_export.rewrites import winograd
from cgan_export.sources.importers.assembly import AssumedSettings, ImportOverrides
from cgan_export.sources.input_adapter import ARGUMENT_CHOICES, validate_input_dependence
from cgan_export.sources.loader import Source, SourceOptions, load_source
from cgan_export.tracing.freeze import freeze_module
from cgan_export.tracing.trace import trace_module
from cgan_export.verify import Agreement, TorchReference, verify_and_add_pixels
from cgan_serve.model_file import provenance
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.metadata import NORMAL, UNIFORM_INTERVALS, Metadata, TensorSpec
from cgan_serve.model_file.noise import validate_truncation
from cgan_serve.runtime.cpu_executor import MIN_BATCH_SIZE, compute_batch_size
from cgan_serve.runtime.session import get_cuda_unavailable_reason
from cgan_train.torch_state import isolate_torch_state

_LAYOUTS = {"uint8": "NHWC", "float32": "NCHW"}
_PRECISIONS = ("fp32", "fp16", "int8")
_MAX_WEIGHT_BYTES = 2 * 10**9


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `export`."""

    path: Path
    metadata: Metadata
    rewrites: dict[str, int]
    """A description of each kind of change to the graph, and the number of times that it was applied."""
    agreement: Agreement
    recognised: str | None
    """A description of the detected architecture or input format. It is None for cgan's own checkpoints."""
    assumed: AssumedSettings | None
    """The settings that were used for another project's checkpoint, which does not store them."""
    warnings: tuple[str, ...]
    """Messages for the user, for example that the training run is unfinished."""


def export(
    source: nn.Module | str | PathLike[str],
    path: str | PathLike[str] | None = None,
    *,
    z_dim: int | None = None,
    classes: ClassSpec | None = None,
    target: str = "cpu",
    precision: str | None = None,
    output: str = "uint8",
    single: bool = False,
    truncation: float | None = None,
    range: str | None = None,
    noise: str | None = None,
    arguments: str | None = None,
    module: str | None = None,
    entry: str | None = None,
    eps: float | None = None,
    activation: str | None = None,
    upsampling: str | None = None,
    force: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> Report:
    """Export the generator of a checkpoint, or a module with `forward(z, label)`, as one verified ONNX file.

    A checkpoint of cgan or of a supported project needs no other argument. For the latter, `eps`, `activation` and
    `upsampling` override the settings that export assumes.

    A module needs `z_dim` and `classes` (a count, a list of names, or a file of names), and is not modified. It must
    return [N, C, H, W] in [-1, 1], or in [0, 1] with `range="sigmoid"`. `noise` is the distribution that it was trained
    on: "normal" (the default), "uniform" on [-1, 1], or "uniform01". `arguments`, such as "z,one-hot", is needed only
    if the order or format of its arguments cannot be detected. `module="file.py:Generator"` builds a module and loads
    its weights from the file `source`; `entry` selects a state dict if the file contains several.

    `path` defaults to `source` with the suffix `.onnx`. `truncation` becomes the model's default truncation.
    `precision` defaults to "fp16" for the target "cuda", and to "fp32" otherwise. `single` tunes the graph for one
    image at a time. The model is verified on `device`. `force` exports a collapsed run, or a module whose output
    ignores z or the label.
    """
    precision, device = precision or ("fp16" if target == "cuda" else "fp32"), validate_device(device)
    for name, value, choices in [
        ("target", target, targets.TARGETS),
        ("precision", precision, _PRECISIONS),
        ("output", output, _LAYOUTS),
        ("range", range or "tanh", BLACK_LEVELS),
        ("noise", noise or NORMAL, (NORMAL, *UNIFORM_INTERVALS)),
        ("arguments", arguments or ARGUMENT_CHOICES[0], ARGUMENT_CHOICES),
    ]:
        if value not in choices:
            raise make_unknown_choice_error(name, value, choices)
    if precision == "int8" and target != "cpu":
        raise InputError(f"precision int8 is available only for the cpu target, not for {target}.")
    if single and target != "cpu":
        raise InputError(f"single (--single) is available only for the cpu target, not for {target}.")
    if device == "cuda" and (reason := get_cuda_unavailable_reason()):
        raise InputError(f"Device cuda cannot be used: {reason}.")
    overrides = ImportOverrides(
        eps=eps, activation=activation, upsampling=upsampling, truncation=validate_truncation(truncation)
    )
    options = SourceOptions(
        z_dim=z_dim,
        classes=classes,
        range=range,
        noise=noise,
        arguments=arguments,
        module=module,
        entry=entry,
        overrides=overrides,
        force=force,
    )
    if not isinstance(source, nn.Module | str | PathLike):
        raise InputError(f"source must be a torch module or the path of a checkpoint, not {type(source).__name__}.")
    module_or_path = source if isinstance(source, nn.Module) else Path(source)
    output_path = _resolve_output_path(path, module_or_path)

    with isolate_torch_state(0, resolve_threads(threads)):
        loaded_source = load_source(module_or_path, options)
        if sum(4 * tensor.numel() for tensor in loaded_source.generator.parameters()) > _MAX_WEIGHT_BYTES:
            raise InputError("The generator's weights exceed 2 GB, which is the limit for a single ONNX file.")
        reference = TorchReference(loaded_source)
        if loaded_source.probe:
            validate_input_dependence(loaded_source.generator, loaded_source.probe)
        model, counts, simulation = _build_model(loaded_source, reference, target, precision, output, single)
        on_gpu = device == "cuda" or (
            device == "auto" and (target == "cuda" or precision == "fp16") and not get_cuda_unavailable_reason()
        )
        model, agreement = verify_and_add_pixels(model, simulation, reference, on_gpu, threads)
    model = model.add_entry(provenance.ENTRY_KEY, loaded_source.provenance.to_dict())
    write_file_atomically(output_path, model.content)
    return Report(
        path=output_path,
        metadata=model.metadata,
        rewrites=counts,
        agreement=agreement,
        recognised=loaded_source.description,
        assumed=loaded_source.assumed,
        warnings=loaded_source.warnings,
    )


def _build_model(
    source: Source, reference: TorchReference, target: str, precision: str, output_dtype: str, single: bool
) -> tuple[ModelFile, dict[str, int], ModelFile | None]:
    """Return the model, the counts of its rewrites, and for fp16 a model that simulates its rounding on a CPU."""
    sizes, layout = dict(zip("HWC", reference.shape, strict=True)), _LAYOUTS[output_dtype]
    condition = source.input_condition
    input_specs = (
        TensorSpec(name="z", dtype="float32", shape=(source.z_dim,)),
        TensorSpec(name=condition.name, dtype=condition.dtype, shape=condition.shape),
    )
    output_spec = TensorSpec(name="image", dtype=output_dtype, shape=tuple(sizes[axis] for axis in layout[1:]))
    high_precision = output_dtype == "float32" or precision == "fp16"
    traced_model = trace_module(freeze_module(source.generator), input_specs)
    rewrites = targets.INT8_REWRITES if precision == "int8" else targets.TARGETS[target]

    def optimize_model(batch_size: int, simulate: bool = False) -> tuple[ModelFile, dict[str, int]]:
        editor = GraphEditor(traced_model.clone(), condition, high_precision, batch_size)
        counts = targets.apply_rewrites(editor, rewrites)
        if precision == "fp16":
            convert_to_fp16(editor, simulate)
        finalize.add_label_check(editor)
        finalize.add_output(editor, output_spec, reference.black_level)
        content = finalize.serialize_model(editor)
        if precision == "int8":
            feeds = reference.generate_calibration_feeds()
            content, counts["convolutions computed in int8"] = quantize_convs(content, feeds)
        working_bytes, weight_bytes = estimate_memory(content)
        metadata = Metadata(
            classes=source.classes,
            inputs=input_specs,
            output=output_spec,
            layout=layout,
            noise=source.noise,
            target=target,
            precision=precision,
            working_bytes=working_bytes,
            weight_bytes=weight_bytes,
            fingerprint=source.fingerprint,
            condition=source.condition,
            split_rule=source.split_rule,
            lineage=source.lineage,
        )
        return ModelFile.from_onnx("the exported model", content, metadata), counts

    batch_size = 1 if single else MIN_BATCH_SIZE
    model, counts = optimize_model(batch_size)
    # The runtime's batch size depends on the graph, and the Winograd schedules depend on the batch size.
    if winograd.lower_convs in rewrites and not single and compute_batch_size(model.metadata) > batch_size:
        batch_size = compute_batch_size(model.metadata)
        model, counts = optimize_model(batch_size)
    return model, counts, optimize_model(batch_size, simulate=True)[0] if precision == "fp16" else None


def _resolve_output_path(requested_path: str | PathLike[str] | None, source: nn.Module | Path) -> Path:
    """Return the model's path. It must end in .onnx, so that a mistyped argument cannot overwrite a checkpoint."""
    if requested_path is not None:
        path = Path(requested_path)
    elif isinstance(source, nn.Module):
        raise InputError("Exporting a module requires path, z_dim and classes.")
    else:
        path = source.parent / f"{source.stem}.onnx"
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The output path {path} must end in .onnx.")
    if isinstance(source, Path) and path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"The output path {path} is the checkpoint itself. Choose another path for the model.")
    return path
