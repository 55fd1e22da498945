"""Arithmetic on values with one element per image and channel, such as the gain of a conditional norm."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import GraphEditor, annotate_shape


@dataclass(frozen=True, eq=False)
class PerChannelValues:
    """Arithmetic on tables is evaluated at export, in float64. Other arithmetic adds small operators to the graph."""

    editor: GraphEditor
    data: np.ndarray | ir.Value
    """A table [classes or 1, C or 1] if the values are constant or depend only on the label; otherwise [N, C]."""
    layer_count: int = 0
    """The number of layers whose weights the graph has multiplied these values by."""

    @classmethod
    def from_constant(cls, editor: GraphEditor, constant: np.ndarray | float) -> "PerChannelValues":
        return cls(editor, np.atleast_2d(np.asarray(constant, np.float64)))

    @property
    def table(self) -> np.ndarray | None:
        return self.data if isinstance(self.data, np.ndarray) else None

    def equals(self, scalar: float) -> bool:
        return self.table is not None and bool((self.table == scalar).all())

    def _to_operand(self) -> ir.Value:
        return self.editor.gather_by_label(self.data) if isinstance(self.data, np.ndarray) else self.data

    def _apply_binary_op(self, op_type: str, other: "PerChannelValues") -> "PerChannelValues":
        result = self.editor.add_op(op_type, self._to_operand(), other._to_operand())
        return PerChannelValues(self.editor, result, max(self.layer_count, other.layer_count))

    def __add__(self, other: "PerChannelValues") -> "PerChannelValues":
        if self.table is not None and other.table is not None:
            return PerChannelValues(self.editor, self.table + other.table)
        if self.equals(0) or other.equals(0):
            return other if self.equals(0) else self
        return self._apply_binary_op("Add", other)

    def __mul__(self, other: "PerChannelValues") -> "PerChannelValues":
        if self.table is not None and other.table is not None:
            return PerChannelValues(self.editor, self.table * other.table)
        if self.equals(0) or other.equals(1):
            return self
        if other.equals(0) or self.equals(1):
            return other
        return self._apply_binary_op("Mul", other)

    def __neg__(self) -> "PerChannelValues":
        data = self.data
        return replace(self, data=-data if isinstance(data, np.ndarray) else self.editor.add_op("Neg", data))

    def to_nc(self, channel_count: int) -> ir.Value:
        """Return [N, C], even if all rows are equal: the runtime's inner loop then covers N x C elements, not C."""
        if not isinstance(self.data, np.ndarray):
            return self.data
        return self.editor.gather_per_image(np.broadcast_to(self.data, (len(self.data), channel_count)))

    def to_nchw(self, channel_count: int) -> ir.Value:
        """Return the values in a shape that broadcasts to [N, C, H, W]."""
        if isinstance(self.data, np.ndarray):
            return self.editor.gather_by_label(self.data[:, :, None, None])
        return annotate_shape(self.editor.reshape(self.data, -1, channel_count, 1, 1), channel_count, 1, 1)
