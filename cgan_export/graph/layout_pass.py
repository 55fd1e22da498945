"""The base class of passes that move convolutions, and the simple operators around them, to another memory layout.

A feature map is converted to or from NCHW only next to an operator that the pass does not support, which is unchanged.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any, Generic, Protocol, Self, TypeVar

import onnx_ir as ir

from cgan_export.graph import patterns
from cgan_export.graph.channel_operands import find_channel_operands
from cgan_export.graph.editor import GraphEditor, get_attribute, get_attributes, get_chw_shape, get_input
from cgan_export.graph.per_channel import PerChannelValues

_ACTIVATIONS = ("LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "HardSwish", "Mish")


class LayoutTensor(Protocol):
    """An immutable feature map in the new layout. It may defer a per-channel bias until `materialize_bias`."""

    @classmethod
    def from_nchw(cls, editor: GraphEditor, value: ir.Value, shape: tuple[int, int, int]) -> Self: ...
    def to_nchw(self) -> ir.Value: ...
    def materialize_bias(self) -> Self: ...
    def apply_op(self, op_type: str, **attributes: Any) -> Self: ...
    def apply_relu(self) -> Self: ...
    def add_bias(self, bias: PerChannelValues) -> Self: ...
    def apply_scale(self, scale: PerChannelValues) -> Self: ...
    def add(self, other: Self) -> Self: ...
    def multiply(self, other: Self) -> Self: ...
    def concat_channels(self, other: Self) -> Self: ...
    def apply_1x1_conv(self, conv: patterns.Convolution) -> Self: ...


TensorT = TypeVar("TensorT", bound=LayoutTensor)


class LayoutPass(ABC, Generic[TensorT]):
    def __init__(self, editor: GraphEditor, tensor_type: type[TensorT]) -> None:
        self.editor, self._tensor_type, self._nodes = editor, tensor_type, list(editor.graph)
        self.counts: Counter[str] = Counter()
        self._channel_operands = find_channel_operands(editor)
        self._tensors: dict[ir.Value, TensorT] = {}

    @abstractmethod
    def is_entry_node(self, node: ir.Node) -> bool:
        """Return whether `node` gains enough from the new layout to justify converting its input."""

    @abstractmethod
    def match_exit_op(self, node: ir.Node) -> Callable[[TensorT], ir.Value] | None:
        """Return an implementation of `node` that reads the new layout and writes NCHW, if there is one."""

    @abstractmethod
    def match_unary_op(self, node: ir.Node) -> Callable[[TensorT], TensorT] | None:
        """Return this layout's own implementation of an operator on one feature map, if there is one."""

    def run(self) -> dict[str, int]:
        converted_values: set[ir.Value | None] = set()
        replacements = {}
        for node in self._nodes:
            has_converted_input, output = not converted_values.isdisjoint(node.inputs), node.outputs[0]
            if exit_op := self.match_exit_op(node):
                if has_converted_input:
                    replacements[output] = exit_op(self._convert_value(get_input(node, 0)))
            elif (has_converted_input or self.is_entry_node(node)) and self._match_node(node):
                self._convert_value(output)
                converted_values.add(output)
        # Every converted value is also converted back to NCHW. Unused conversions are removed with the old nodes.
        replacements |= {value: x.to_nchw() for value, x in self._tensors.items() if value in converted_values}
        for old, new in replacements.items():
            self.editor.replace_value(old, new)
        return self.counts

    def _convert_value(self, value: ir.Value) -> TensorT:
        """Return `value` in the new layout. The conversion is placed as early in the graph as possible."""
        if value not in self._tensors:
            node, shape = value.producer(), get_chw_shape(value)
            assert shape is not None
            build = self._match_node(node) if node is not None else None
            self._tensors[value] = build() if build else self._tensor_type.from_nchw(self.editor, value, shape)
        return self._tensors[value]

    def _match_node(self, node: ir.Node) -> Callable[[], TensorT] | None:
        """Return a function that builds the output of `node` in the new layout, or None if `node` is unsupported."""
        shape = get_chw_shape(node.outputs[0])
        if shape is None or not node.inputs:
            return None
        if node.op_type in ("Add", "Mul"):
            return self._match_binary_op(node, shape)
        if node.op_type == "Concat" and get_attribute(node, "axis", 0) in (1, -3):
            inputs = [get_input(node, index) for index in range(len(node.inputs))]
            if not all(map(get_chw_shape, inputs)):
                return None
            return lambda: reduce(self._tensor_type.concat_channels, map(self._convert_value, inputs))
        if not get_chw_shape(get_input(node, 0)):
            return None
        unary_op = self.match_unary_op(node) or self._match_common_op(node)
        return (lambda: unary_op(self._convert_value(get_input(node, 0)))) if unary_op else None

    def _match_common_op(self, node: ir.Node) -> Callable[[TensorT], TensorT] | None:
        """Match the unary operators that every layout supports."""
        if conv := patterns.match_conv(node, kernel_sizes=(1,)):
            return lambda x: x.apply_1x1_conv(conv)
        if node.op_type in _ACTIVATIONS:
            return lambda x: x.materialize_bias().apply_op(node.op_type, **get_attributes(node))
        return self._tensor_type.apply_relu if node.op_type == "Relu" else None

    def _match_binary_op(self, node: ir.Node, shape: tuple[int, int, int]) -> Callable[[], TensorT] | None:
        is_add, convert = node.op_type == "Add", self._convert_value
        x, other = sorted((get_input(node, 0), get_input(node, 1)), key=lambda value: value in self._channel_operands)
        if get_chw_shape(x) != shape:
            return None
        if operand := self._channel_operands.get(other):
            return lambda: convert(x).add_bias(operand) if is_add else convert(x).apply_scale(operand)
        if get_chw_shape(other) == shape:
            return lambda: convert(x).add(convert(other)) if is_add else convert(x).multiply(convert(other))
        return None
