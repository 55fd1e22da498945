"""Folds conditional batch norm into one scale vector and one shift vector per class.

    gain[y] * (x - mean) / sqrt(var + eps) + bias[y]  =  scale[y] * x + shift[y]
    scale = gain / sqrt(var + eps),   shift = bias - scale * mean

Any chain of per-channel additions and multiplications on one feature map is folded in the same way, so the module's
implementation does not matter. If the gain depends on z or on a vector condition, as in BigGAN, the graph computes the
two vectors for each image.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from cgan_export.graph.channel_operands import find_channel_operands
from cgan_export.graph.editor import GraphEditor, annotate_shape, get_attribute, get_chw_shape, get_constant, get_input
from cgan_export.graph.per_channel import PerChannelValues


@dataclass(frozen=True)
class _Affine:
    """scale * source + shift"""

    source: ir.Value
    scale: PerChannelValues
    shift: PerChannelValues
    includes_norm: bool = False

    def multiply(self, values: PerChannelValues) -> "_Affine":
        return replace(self, scale=self.scale * values, shift=self.shift * values)

    def add(self, values: PerChannelValues) -> "_Affine":
        return replace(self, shift=self.shift + values)

    def describe_folding(self) -> str | None:
        """Return the description under which the folding is counted, or None if it should not be folded."""
        scale, shift = self.scale.table, self.shift.table
        if not all(np.isfinite(table).all() for table in (scale, shift) if table is not None):
            return None
        if scale is None or shift is None:
            is_profitable = self.includes_norm or scale is None
            return "conditional batch norms folded into a scale and shift per image" if is_profitable else None
        if len(scale) > 1 or (self.includes_norm and len(shift) > 1):
            return "conditional batch norms folded into a scale and shift per class"
        return "unconditional batch norms folded into a scale and shift" if self.includes_norm else None


def fold_norms(editor: GraphEditor) -> dict[str, int]:
    nodes, operands = list(editor.graph), find_channel_operands(editor)
    affines: dict[ir.Value, _Affine] = {}
    for node in nodes:
        affine = _match_affine(editor, node, affines, operands)
        if affine and get_chw_shape(affine.source) == get_chw_shape(node.outputs[0]):
            affines[node.outputs[0]] = affine

    chain_outputs = [
        value
        for value in affines
        if value.is_graph_output() or any(consumer.outputs[0] not in affines for consumer in value.consumers())
    ]
    counts: Counter[str] = Counter()
    # In reverse, because one chain's output may be the source of a later chain, whose new nodes must be updated too.
    for value in reversed(chain_outputs):
        affine, shape = affines[value], get_chw_shape(value)
        if (description := affine.describe_folding()) and shape:
            scaled = annotate_shape(editor.add_op("Mul", affine.source, affine.scale.to_nchw(shape[0])), *shape)
            editor.replace_value(value, editor.add_op("Add", scaled, affine.shift.to_nchw(shape[0])))
            counts[description] += 1
    return counts


def _match_affine(
    editor: GraphEditor,
    node: ir.Node,
    affines: Mapping[ir.Value, _Affine],
    operands: Mapping[ir.Value, PerChannelValues],
) -> _Affine | None:
    """Return the output of `node` as an affine function of an earlier feature map, if it is one."""
    if node.op_type not in ("BatchNormalization", "Add", "Sub", "Mul", "Div") or not get_chw_shape(node.outputs[0]):
        return None

    def make_table(constant: np.ndarray | float) -> PerChannelValues:
        return PerChannelValues.from_constant(editor, constant)

    def get_affine(value: ir.Value) -> _Affine:
        return affines.get(value) or _Affine(value, make_table(1), make_table(0))

    left, right = get_input(node, 0), get_input(node, 1)
    if node.op_type == "BatchNormalization":
        parameters = [array.astype(np.float64) for array in map(get_constant, node.inputs[1:]) if array is not None]
        if len(parameters) != 4 or get_attribute(node, "training_mode", 0):
            return None
        gain, bias, mean, variance = parameters
        scale = gain / np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
        normalized = get_affine(left).multiply(make_table(scale)).add(make_table(bias - scale * mean))
        return replace(normalized, includes_norm=True)

    if left in operands and node.op_type in ("Add", "Mul"):
        left, right = right, left
    if operand := operands.get(right):
        match node.op_type:
            case "Add":
                return get_affine(left).add(operand)
            case "Sub":
                return get_affine(left).add(-operand)
            case "Mul":
                return get_affine(left).multiply(operand)
        if operand.table is None or not operand.table.all():
            return None
        # A hand-written batch norm appears as a division by a per-channel constant.
        quotient = get_affine(left).multiply(make_table(1 / operand.table))
        return replace(quotient, includes_norm=quotient.includes_norm or operand.table.shape[1] > 1)

    first, second = get_affine(left), get_affine(right)
    if node.op_type == "Add" and first.source is second.source:  # x + gain * x
        includes_norm = first.includes_norm or second.includes_norm
        return _Affine(first.source, first.scale + second.scale, first.shift + second.shift, includes_norm)
    return None
