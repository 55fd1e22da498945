"""Gives a rewritten graph the label check and the output that every model file has, and serializes it."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cgan_export.graph.editor import GraphEditor
from cgan_serve.model_file.metadata import TensorSpec


def add_label_check(editor: GraphEditor) -> None:
    """Make the graph fail on a label that is out of range. Gather alone would read -1 as the last class."""
    if (label := editor.label) is None:
        return
    uses = list(label.uses())
    is_negative = editor.add_op("Less", label, np.array(0))
    nonnegative_label = editor.add_op("Where", is_negative, np.array(editor.class_count), label)
    checked_label = editor.add_op("Gather", np.arange(editor.class_count), nonnegative_label)
    for node, index in uses:
        node.replace_input_with(index, checked_label)


def add_output(editor: GraphEditor, output: TensorSpec, black_level: float) -> None:
    """Convert the generator's images, which are in [`black_level`, 1], to the dtype and layout of `output`."""
    image = editor.graph.outputs[0]
    if output.dtype == "uint8":
        # Cast truncates, so adding 0.5 first rounds to the nearest integer.
        scale = 255 / (1 - black_level)
        levels = editor.add_op("Mul", image, np.array(scale))
        levels = editor.add_op("Add", levels, np.array(0.5 - black_level * scale))
        levels = editor.add_op("Clip", levels, np.array(0.0), np.array(255.0))
        image = editor.add_op("Transpose", editor.add_op("Cast", levels, to=ir.DataType.UINT8), perm=[0, 2, 3, 1])
    else:
        if black_level == 0:  # Clip a tanh's undershoot.
            image = editor.add_op("Max", image, np.array(0.0))
        scale = 2 / (1 - black_level)
        image = editor.add_op("Add", editor.add_op("Mul", image, np.array(scale)), np.array(1 - scale))
    image.dtype, image.shape = ir.DataType.from_numpy(np.dtype(output.dtype)), ir.Shape(["N", *output.shape])
    editor.graph.outputs[0] = image
    image.name = output.name


def serialize_model(editor: GraphEditor) -> bytes:
    """Return the ONNX model without the exporter's debug metadata, which contains local file paths."""
    editor.remove_dead_nodes()
    model = editor.model
    passes.CommonSubexpressionEliminationPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
    passes.NameFixPass()(model)
    model.producer_name, model.producer_version = "cgan", None
    proto = ir.to_proto(model)
    del proto.graph.value_info[:], proto.metadata_props[:]
    for entry in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        entry.ClearField("metadata_props")
    return proto.SerializeToString()
