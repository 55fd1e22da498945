"""Estimates how much memory a graph accesses. The runtimes derive their batch size from the estimate."""

import math

import onnx
from onnx import helper, shape_inference

_VIEW_OPS = ("Reshape", "Unsqueeze", "Squeeze", "Flatten")


def estimate_memory(onnx_model: bytes) -> tuple[int, int]:
    """Return the working bytes per image, and the bytes of the weights after constant folding.

    The working bytes are the most that any one operator reads and writes, without its weights.
    """
    model = onnx.load_from_string(onnx_model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    byte_counts = {
        value.name: _count_bytes(tensor_type.elem_type, [dim.dim_value for dim in tensor_type.shape.dim])
        for value in (*graph.input, *graph.value_info, *graph.output)
        if (tensor_type := value.type.tensor_type).elem_type
    }
    byte_counts |= {tensor.name: _count_bytes(tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}

    activation_names, working_bytes = {value.name for value in graph.input}, 1
    weight_names: set[str] = set()
    for node in graph.node:
        if activation_names.isdisjoint(node.input):
            continue
        activation_names.update(node.output)
        # A Gather reads only the rows that it copies.
        read_names = node.output if node.op_type == "Gather" else node.input
        weight_names.update(name for name in read_names if name not in activation_names)
        if node.op_type not in _VIEW_OPS:
            accessed_names = (name for name in (*read_names, *node.output) if name in activation_names)
            working_bytes = max(working_bytes, sum(byte_counts.get(name, 0) for name in accessed_names))
    return working_bytes, sum(byte_counts.get(name, 0) for name in weight_names)


def _count_bytes(element_type: int, shape: list[int]) -> int:
    return math.prod(shape) * helper.tensor_dtype_to_np_dtype(element_type).itemsize
