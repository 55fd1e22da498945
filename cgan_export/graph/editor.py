"""Helpers with which the rewrites inspect and extend a traced graph."""

import hashlib
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cgan_data.conditions import Condition, LabelCondition
from cgan_serve.runtime.cpu_executor import MIN_BATCH_SIZE

Operand = ir.Value | np.ndarray | None


class GraphEditor:
    """Adds nodes to a generator's graph in any order. `remove_dead_nodes` restores the topological order."""

    def __init__(
        self, model: ir.Model, condition: Condition, high_precision: bool = False, batch_size: int = MIN_BATCH_SIZE
    ) -> None:
        self.model, self.graph = model, model.graph
        self.high_precision = high_precision
        """Whether rewrites must preserve about five significant digits, rather than only 8-bit pixel values."""
        self.batch_size = batch_size
        """The number of images per core to tune for. 1 means a single image that all cores compute together."""
        self.z, condition_input = self.graph.inputs
        self.label: ir.Value | None = None
        self.class_count = 0
        if isinstance(condition, LabelCondition):
            self.label, self.class_count = condition_input, condition.class_count
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        self._name_counter = count()

    def _make_name(self) -> str:
        return f"_{next(self._name_counter)}"

    def add_constant(self, array: np.ndarray, keep_dtype: bool = False) -> ir.Value:
        """Return an initializer, reusing an equal one. Floats are converted to float32 unless `keep_dtype` is set."""
        array = np.asarray(array, np.float32 if array.dtype.kind == "f" and not keep_dtype else None, order="C")
        key = (array.dtype, array.shape, hashlib.sha256(array.data).digest())
        if key not in self._constants:
            tensor = ir.tensor(array)
            self._constants[key] = ir.val(self._make_name(), tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def add_node(self, op_type: str, *inputs: Operand, output_count: int, **attributes: Any) -> Sequence[ir.Value]:
        """Append a node and return its outputs. Arrays among `inputs` become initializers."""
        values = [self.add_constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        outputs = [ir.val(self._make_name()) for _ in range(output_count)]
        self.graph.append(ir.node(op_type, values, attributes, outputs=outputs, name=self._make_name()))
        return outputs

    def add_op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Append a node with one output and return that output."""
        return self.add_node(op_type, *inputs, output_count=1, **attributes)[0]

    def reshape(self, value: Operand, *shape: int) -> ir.Value:
        return self.add_op("Reshape", value, np.array(shape))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        return self.add_op("Slice", value, np.array([start]), np.array([stop]), np.array([axis]))

    def gather_by_label(self, table: np.ndarray) -> ir.Value:
        """Return each image's row of `table` [classes, ...]. A single row becomes a constant that broadcasts."""
        return self.add_constant(table) if len(table) == 1 else self.gather_per_image(table)

    def gather_per_image(self, table: np.ndarray) -> ir.Value:
        """Return each image's row of `table` as [N, ...], even if `table` has a single row."""
        # ArgMax over one element is 0, which gives each image the index 0 for any condition type.
        indices = (
            self.label if len(table) > 1 else self.add_op("ArgMax", self.slice(self.z, 1, 0, 1), axis=1, keepdims=0)
        )
        return annotate_shape(self.add_op("Gather", table, indices), *table.shape[1:])

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        new.shape, new.type = old.shape, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def remove_dead_nodes(self) -> None:
        """Sort the nodes topologically, and remove those that the output does not depend on."""
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)


def annotate_shape(value: ir.Value, *shape: int) -> ir.Value:
    """Mark a new value as float32 [N, *shape], so that later rewrites can match it."""
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(["N", *shape])
    return value


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def get_attribute(node: ir.Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def get_input(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_sample_shape(value: ir.Value) -> tuple[int, ...] | None:
    """Return the shape without the batch axis, if `value` is float32 [N, ...] and its other dimensions are static."""
    if value.dtype != ir.DataType.FLOAT or not value.shape or value.shape[0] != ir.SymbolicDim("N"):
        return None
    sizes = tuple(size for size in value.shape[1:] if isinstance(size, int))
    return sizes if len(sizes) == len(value.shape) - 1 else None


def get_chw_shape(value: ir.Value) -> tuple[int, int, int] | None:
    """Return (C, H, W) if `value` is a feature map: float32 [N, C, H, W] with static C, H and W."""
    match get_sample_shape(value):
        case (channel_count, height, width):
            return channel_count, height, width
    return None
