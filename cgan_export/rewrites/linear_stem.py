"""Replaces a transposed convolution of a 1x1 input, the first layer of a DCGAN, with a matrix multiplication.

    out[c, y, x] = sum over i of in[i] w[i, c, y, x]

ConvTranspose reads all weights once per image, whereas Gemm reads them once per batch.
"""

import numpy as np

from cgan_export.graph.editor import (
    GraphEditor,
    get_attribute,
    get_chw_shape,
    get_constant,
    get_input,
    get_optional_input,
)


def convert_stem_to_gemm(editor: GraphEditor) -> dict[str, int]:
    count = 0
    for node in list(editor.graph):
        if node.op_type != "ConvTranspose" or (weight := get_constant(node.inputs[1])) is None:
            continue
        x, output, bias_input = get_input(node, 0), node.outputs[0], get_optional_input(node, 2)
        bias = get_constant(bias_input) if bias_input else np.zeros(weight.shape[1])
        shapes_match = get_chw_shape(x) == (len(weight), 1, 1) and get_chw_shape(output) == weight.shape[1:]
        is_dense = not any(get_attribute(node, "pads", [])) and set(get_attribute(node, "dilations", [1])) == {1}
        if shapes_match and is_dense and bias is not None:
            vector = editor.reshape(x, -1, len(weight))
            flat = editor.add_op("Gemm", vector, weight.reshape(len(weight), -1), bias.repeat(weight[0, 0].size))
            editor.replace_value(output, editor.reshape(flat, -1, *weight.shape[1:]))
            count += 1
    return {"transposed convolutions of a 1x1 input replaced by matrix multiplications": count}
