"""Converts feature maps to [N, H, W, C], the layout of a GPU's tensor cores, and minimizes elementwise operators.

In onnxruntime each Add or Mul is one more pass over a feature map. Therefore a convolution's bias is merged with the
next bias, and an upsampled shortcut is broadcast instead of copied. Each convolution is placed between two Transpose
nodes, which cancel those that the runtime inserts around it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cgan_export.graph import patterns
from cgan_export.graph.editor import GraphEditor
from cgan_export.graph.layout_pass import LayoutPass
from cgan_export.graph.patterns import Convolution
from cgan_export.graph.per_channel import PerChannelValues

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_CHANNEL_ALIGNMENT = 8  # Tensor cores need a multiple of this channel count.
_MAX_BLOCKED_OUT_CHANNELS = 4


def convert_to_channels_last(editor: GraphEditor) -> dict[str, int]:
    return _ChannelsLastPass(editor, _NhwcTensor).run()


@dataclass(frozen=True, eq=False)
class _NhwcTensor:
    """Represents `full_res` + nearest 2x upsampling of `half_res` + `bias`. One of the first two may be absent."""

    editor: GraphEditor
    full_res: ir.Value | None
    half_res: ir.Value | None
    shape: tuple[int, int, int]
    """(C, H, W)"""
    bias: PerChannelValues

    @classmethod
    def from_nhwc(
        cls, editor: GraphEditor, value: ir.Value, shape: tuple[int, int, int], bias: np.ndarray | float = 0
    ) -> "_NhwcTensor":
        return cls(editor, value, None, shape, PerChannelValues.from_constant(editor, bias))

    @classmethod
    def from_nchw(cls, editor: GraphEditor, value: ir.Value, shape: tuple[int, int, int]) -> "_NhwcTensor":
        return cls.from_nhwc(editor, editor.add_op("Transpose", value, perm=_TO_NHWC), shape)

    def to_nhwc(self) -> ir.Value:
        return self.materialize_bias().sum_terms()

    def to_nchw(self) -> ir.Value:
        return self.editor.add_op("Transpose", self.to_nhwc(), perm=_TO_NCHW)

    def sum_terms(self) -> ir.Value:
        """Return the sum of `full_res` and the upsampled `half_res`, without the bias."""
        editor, (channel_count, height, width) = self.editor, self.shape
        if self.half_res is None:
            assert self.full_res is not None
            return self.full_res
        half_res = editor.reshape(self.half_res, -1, 1, width // 2, 1, channel_count)
        if self.full_res is None:
            total = editor.add_op("Expand", half_res, np.array([2, 1, 2, 1]))
        else:
            total = editor.add_op("Add", editor.reshape(self.full_res, -1, 2, width // 2, 2, channel_count), half_res)
        return editor.reshape(total, -1, height, width, channel_count)

    def _apply_per_channel_op(self, op_type: str, values: PerChannelValues) -> "_NhwcTensor":
        """Apply the operator to `half_res` if there is one. H and W are merged, since each axis slows a broadcast."""
        editor, data, (channel_count, *size) = self.editor, values.data, self.shape
        height, width = (side // (1 + (self.half_res is not None)) for side in size)
        if isinstance(data, np.ndarray):
            operand = editor.gather_by_label(data[:, None])
        else:
            operand = editor.reshape(data, -1, 1, channel_count)
        flat = editor.reshape(self.half_res or self.full_res, -1, height * width, channel_count)
        result = editor.reshape(editor.add_op(op_type, flat, operand), -1, height, width, channel_count)
        return replace(self, half_res=result) if self.half_res else replace(self, full_res=result)

    def _merge_terms(self) -> "_NhwcTensor":
        return replace(self, full_res=self.sum_terms(), half_res=None) if self.full_res and self.half_res else self

    def materialize_bias(self) -> "_NhwcTensor":
        x = self if self.bias.equals(0) else self._apply_per_channel_op("Add", self.bias)
        return replace(x, bias=PerChannelValues.from_constant(self.editor, 0))

    def apply_op(self, op_type: str, **attributes: Any) -> "_NhwcTensor":
        x = self._merge_terms()
        result = self.editor.add_op(op_type, x.half_res or x.full_res, **attributes)
        return replace(x, half_res=result) if x.half_res else replace(x, full_res=result)

    def apply_relu(self) -> "_NhwcTensor":
        return self.materialize_bias().apply_op("Relu")

    def add_bias(self, bias: PerChannelValues) -> "_NhwcTensor":
        return replace(self, bias=self.bias + bias)

    def apply_scale(self, scale: PerChannelValues) -> "_NhwcTensor":
        if scale.equals(1):
            return self
        return replace(self._merge_terms()._apply_per_channel_op("Mul", scale), bias=self.bias * scale)

    def upsample_2x(self) -> "_NhwcTensor":
        channel_count, height, width = self.shape
        return replace(self, full_res=None, half_res=self.sum_terms(), shape=(channel_count, 2 * height, 2 * width))

    def add(self, other: "_NhwcTensor") -> "_NhwcTensor":
        def add_terms(first: ir.Value | None, second: ir.Value | None) -> ir.Value | None:
            return self.editor.add_op("Add", first, second) if first and second else first or second

        full_res, half_res = add_terms(self.full_res, other.full_res), add_terms(self.half_res, other.half_res)
        return replace(self, full_res=full_res, half_res=half_res, bias=self.bias + other.bias)

    def multiply(self, other: "_NhwcTensor") -> "_NhwcTensor":
        return self.from_nhwc(self.editor, self.editor.add_op("Mul", self.to_nhwc(), other.to_nhwc()), self.shape)

    def concat_channels(self, other: "_NhwcTensor") -> "_NhwcTensor":
        result = self.editor.add_op("Concat", self.to_nhwc(), other.to_nhwc(), axis=3)
        return self.from_nhwc(self.editor, result, (self.shape[0] + other.shape[0], *self.shape[1:]))

    def apply_1x1_conv(self, conv: Convolution) -> "_NhwcTensor":
        """A bias that is a table is multiplied by the weights at export, and stays deferred."""
        editor, weight = self.editor, conv.weight[:, :, 0, 0].T
        x = self.materialize_bias() if self.bias.table is None else self
        assert x.bias.table is not None
        bias = np.broadcast_to(x.bias.table, (len(x.bias.table), conv.in_channels)) @ weight + conv.bias
        result = editor.add_op("MatMul", x.sum_terms(), weight)
        return self.from_nhwc(editor, result, (conv.out_channels, *x.shape[1:]), bias)

    def apply_conv(self, conv: Convolution, op_type: str = "Conv", stride: int = 1) -> "_NhwcTensor":
        editor, out_channels = self.editor, conv.out_channels
        channel_padding = -out_channels % _CHANNEL_ALIGNMENT
        weight = np.pad(conv.weight, [(0, channel_padding), (0, 0), (0, 0), (0, 0)])
        is_transposed, pads = op_type == "ConvTranspose", [(conv.kernel_size - 1) // 2] * 4
        weight = weight.swapaxes(0, 1) if is_transposed else weight
        result = editor.add_op(op_type, self.to_nchw(), weight, strides=[stride] * 2, pads=pads)
        result = editor.add_op("Transpose", result, perm=_TO_NHWC)
        height, width = (side * stride if is_transposed else side // stride for side in self.shape[1:])
        result = editor.slice(result, 3, 0, out_channels) if channel_padding else result
        return self.from_nhwc(editor, result, (out_channels, height, width), conv.bias)

    def apply_blocked_conv(self, conv: Convolution) -> "_NhwcTensor":
        """Compute a 3x3 convolution with few output channels in 2x2 blocks, which reads each input 4 times, not 9."""
        editor, out_channels, (_, height, width) = self.editor, conv.out_channels, self.shape
        kernels = [np.pad(conv.weight, [(0, 0), (0, 0), (y, 1 - y), (x, 1 - x)]) for y, x in np.ndindex(2, 2)]
        blocks = self.apply_conv(Convolution(np.concatenate(kernels), np.zeros(4 * out_channels)), stride=2).sum_terms()
        blocks = editor.reshape(blocks, -1, width // 2, 2, 2 * out_channels)
        result = editor.reshape(editor.add_op("Transpose", blocks, perm=[0, 2, 1, 3]), -1, height, width, out_channels)
        return self.from_nhwc(editor, result, (out_channels, height, width), conv.bias)


class _ChannelsLastPass(LayoutPass[_NhwcTensor]):
    def is_entry_node(self, node: ir.Node) -> bool:
        return node.op_type in ("Conv", "ConvTranspose")

    def match_exit_op(self, node: ir.Node) -> None:
        return None

    def match_unary_op(self, node: ir.Node) -> Callable[[_NhwcTensor], _NhwcTensor] | None:
        if conv := (
            patterns.match_conv(node, kernel_sizes=(3, 5, 7))
            or patterns.match_transposed_conv(node)
            or patterns.match_strided_conv(node)
        ):
            return lambda x: self._convert_conv(x, conv, node.op_type)
        return _NhwcTensor.upsample_2x if patterns.match_nearest_upsampling(node) == (2, 2) else None

    def _convert_conv(self, x: _NhwcTensor, conv: Convolution, op_type: str) -> _NhwcTensor:
        self.counts["convolutions converted to the channels-last layout"] += 1
        has_even_size = x.shape[1] % 2 == x.shape[2] % 2 == 0
        if conv.kernel_size == 3 and conv.out_channels <= _MAX_BLOCKED_OUT_CHANNELS and has_even_size:
            return x.apply_blocked_conv(conv)
        return x.apply_conv(conv, op_type, stride=2 if conv.kernel_size == 4 else 1)
