"""Gives each Reshape a constant shape if the traced graph computes that shape from the batch size.

On a GPU, onnxruntime would compute such shapes on the host, between kernel launches.
"""

from cgan_export.graph.editor import GraphEditor, get_constant, get_input, get_sample_shape


def make_reshapes_static(editor: GraphEditor) -> dict[str, int]:
    for node in list(editor.graph):
        shape = get_sample_shape(node.outputs[0]) if node.op_type == "Reshape" else None
        if shape and get_constant(node.inputs[1]) is None:
            editor.replace_value(node.outputs[0], editor.reshape(get_input(node, 0), -1, *shape))
    return {}
