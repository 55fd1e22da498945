"""Converts a graph to fp16, starting at its first convolution or matrix multiplication. Earlier nodes stay float32."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cgan_export.graph.editor import GraphEditor, get_attributes, get_constant, get_input

_WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def convert_to_fp16(editor: GraphEditor, simulate: bool = False) -> None:
    """Convert the graph in place. Its output stays float32.

    With `simulate`, each weight and result is rounded to fp16 but stored as float32, which reproduces the error on a
    CPU. Given a real fp16 graph, onnxruntime on a CPU either skips the rounding between operators or is very slow.
    """
    editor.remove_dead_nodes()
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(editor.model)
    activations: set[ir.Value | None] = set(editor.graph.inputs)
    fp16_outputs: set[ir.Value | None] = set()
    replacements: dict[ir.Value, ir.Value] = {}
    """The value that fp16 operators read instead of each original value."""

    def round_to_fp16(value: ir.Value) -> ir.Value:
        if (array := get_constant(value)) is not None:
            with np.errstate(over="ignore"):  # Verification reports the effect of an overflow.
                return editor.add_constant(array.astype(np.float16), keep_dtype=not simulate)
        producer = value.producer()
        if producer and producer.op_type == "Gather" and value not in fp16_outputs:
            table = get_input(producer, 0)
            if get_constant(table) is not None:
                return editor.add_op("Gather", round_to_fp16(table), producer.inputs[1], **get_attributes(producer))
        rounded = editor.add_op("Cast", value, to=_HALF)
        return editor.add_op("Cast", rounded, to=_FLOAT) if simulate else rounded

    for node in list(editor.graph):
        if activations.isdisjoint(node.inputs):
            continue
        activations.update(node.outputs)
        if node.op_type not in _WEIGHTED_OPS and fp16_outputs.isdisjoint(node.inputs):
            continue
        for index, value in enumerate(node.inputs[: 1 if node.op_type == "Resize" else None]):
            if value is not None and (value in fp16_outputs or value.dtype == _FLOAT):
                if value not in replacements:
                    replacements[value] = value if value in fp16_outputs and not simulate else round_to_fp16(value)
                node.replace_input_with(index, replacements[value])
        for output in node.outputs if node.op_type != "Cast" else ():
            if output.dtype == _FLOAT:
                # Assign a new type object, because clones of a graph share the old one.
                output.type = ir.TensorType(_FLOAT if simulate else _HALF)
                fp16_outputs.add(output)
    image = editor.graph.outputs[0]
    editor.graph.outputs[0] = round_to_fp16(image) if simulate else editor.add_op("Cast", image, to=_FLOAT)
