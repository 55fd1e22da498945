"""Folds a constant per-channel scale into the weights of the convolutions that produce its input.

s * (conv(a) + upsample(conv(b))) = (s * conv)(a) + upsample((s * conv)(b))
"""

import numpy as np
import onnx_ir as ir

from cgan_export.graph import patterns
from cgan_export.graph.editor import GraphEditor, get_chw_shape, get_constant, get_input


def fold_scales(editor: GraphEditor) -> dict[str, int]:
    count = 0
    for node in list(editor.graph):
        scale = get_constant(node.inputs[1]) if node.op_type == "Mul" else None
        shape = get_chw_shape(node.outputs[0])
        if scale is None or shape is None or scale.shape != (1, shape[0], 1, 1):
            continue
        if producers := _find_producer_convs(get_input(node, 0), shape[0]):
            for producer, conv in producers:
                weight = conv.weight * scale.reshape(-1, 1, 1, 1)
                weight = weight if producer.op_type == "Conv" else weight.swapaxes(0, 1)
                producer.resize_inputs(3)
                producer.replace_input_with(1, editor.add_constant(weight))
                producer.replace_input_with(2, editor.add_constant(conv.bias * np.ravel(scale)))
            editor.replace_value(node.outputs[0], get_input(node, 0))
            editor.graph.remove(node, safe=True)
            count += 1
    return {"batch norm scales folded into convolution weights": count}


def _find_producer_convs(value: ir.Value, channel_count: int) -> list[tuple[ir.Node, patterns.Convolution]]:
    """Return the convolutions whose sum is `value`, or [] if it has another term or a term has another consumer."""
    node, shape = value.producer(), get_chw_shape(value)
    if node is None or shape is None or shape[0] != channel_count or len(value.uses()) > 1 or value.is_graph_output():
        return []
    if conv := patterns.match_conv(node) or patterns.match_transposed_conv(node):
        return [(node, conv)]
    if node.op_type == "Add":
        first, second = (_find_producer_convs(get_input(node, index), channel_count) for index in range(2))
        return first + second if first and second else []
    return _find_producer_convs(get_input(node, 0), channel_count) if patterns.match_nearest_upsampling(node) else []
