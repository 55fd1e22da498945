"""Traces a frozen module into an ONNX graph with a dynamic batch size."""

import builtins
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch.export import ExportedProgram

from cgan_base.errors import InputError, get_first_line
from cgan_export.tracing.module_state import StatelessModule
from cgan_serve.model_file.metadata import TensorSpec

OPSET, IR_VERSION = 18, 8

# The tracer treats sizes of 0 and 1 as constants.
_EXAMPLE_BATCH_SIZE = 3


def trace_module(module: nn.Module, inputs: Sequence[TensorSpec]) -> ir.Model:
    """Return the graph of `module(z, condition)`. `inputs` describes those two arguments."""
    example_inputs = tuple(
        torch.zeros(_EXAMPLE_BATCH_SIZE, *spec.shape, dtype=getattr(torch, spec.dtype)) for spec in inputs
    )
    batch_dim = torch.export.Dim("N")
    dynamic_shapes = {"z": {0: batch_dim}, "condition": {0: batch_dim}}
    wrapper = _SignatureWrapper(module).eval()
    try:
        with suppress_output():
            with _use_symbolic_len(module):
                model = _convert_to_onnx(wrapper, example_inputs, dynamic_shapes)
            if _has_fixed_batch(model):
                # len(z) in another file returns a constant int, except in the slower tracer, which reads the bytecode.
                model = _convert_to_onnx(
                    torch.export.export(wrapper, example_inputs, dynamic_shapes=dynamic_shapes, strict=True),
                    (),
                    dynamic_shapes,
                )
            if any(isinstance(layer, StatelessModule) for layer in module.modules()):
                # Fold the power iteration into the weights. The exporter folds only small constants.
                onnxscript.optimizer.optimize(model, input_size_limit=2**31, output_size_limit=2**31)
    except (torch.onnx.OnnxExporterError, TorchDynamoException) as error:
        raise InputError(f"PyTorch cannot trace this generator: {get_first_line(error.__cause__ or error)}") from error
    if _has_fixed_batch(model):
        raise InputError(
            "This generator has a fixed batch size when traced. Use z.shape[0], and do not convert it with int()."
        )
    model.graph.inputs[1].name = inputs[1].name
    model.ir_version = IR_VERSION
    return model


def _convert_to_onnx(
    module: nn.Module | ExportedProgram, example_inputs: tuple[torch.Tensor, ...], dynamic_shapes: dict[str, Any]
) -> ir.Model:
    program = torch.onnx.export(
        module,
        example_inputs,
        input_names=["z", "label"],
        dynamic_shapes=dynamic_shapes,
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model


@contextmanager
def _use_symbolic_len(module: nn.Module) -> Iterator[None]:
    """Make `len(tensor)` mean `tensor.shape[0]` in the files that define `module`, so that the batch size is dynamic.

    The bytecode tracer achieves the same, but rejects modules that assign to `.data`.
    """

    def get_length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else builtins.len(value)

    namespaces = []
    for layer in module.modules():
        namespace = getattr(type(layer).forward, "__globals__", {"len": len})
        if "len" not in namespace and not namespace.get("__name__", "").startswith("torch."):
            namespace["len"] = get_length
            namespaces.append(namespace)
    try:
        yield
    finally:
        for namespace in namespaces:
            del namespace["len"]


def _has_fixed_batch(model: ir.Model) -> bool:
    return any(value.shape is None or value.shape.is_static(0) for value in model.graph.inputs)


class _SignatureWrapper(nn.Module):
    """Gives every generator the same argument names, which `dynamic_shapes` refers to."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, z: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        return self.generator(z, condition)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress the exporter's torchvision and deprecation warnings, and the graphs that it prints on failure."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
