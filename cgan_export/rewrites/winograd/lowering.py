"""Converts each 3x3 and 4x4 convolution, and the simple operators around it, to the pixel-major layout."""

from collections.abc import Callable

import onnx_ir as ir

from cgan_export.graph import patterns
from cgan_export.graph.editor import GraphEditor, get_attribute, get_constant
from cgan_export.graph.layout_pass import LayoutPass
from cgan_export.graph.patterns import Convolution
from cgan_export.graph.per_channel import PerChannelValues
from cgan_export.rewrites.winograd import head, resampling
from cgan_export.rewrites.winograd.convolution import apply_winograd_conv, is_upsampled
from cgan_export.rewrites.winograd.pixel_major import PixelMajorTensor
from cgan_export.rewrites.winograd.transforms import ConvKind


def lower_convs(editor: GraphEditor) -> dict[str, int]:
    return _WinogradPass(editor, PixelMajorTensor).run()


def _match_winograd_conv(node: ir.Node, batch_size: int) -> tuple[Convolution, ConvKind] | None:
    """Match a convolution that Winograd's algorithm speeds up. With very few channels, the transforms cost too much."""
    matches = {
        ConvKind.SAME: patterns.match_conv(node, kernel_sizes=(3,)),
        ConvKind.TRANSPOSED: patterns.match_transposed_conv(node),
        ConvKind.STRIDED: patterns.match_strided_conv(node),
    }
    for kind, conv in matches.items():
        # With stride 2, the saving on a single image is less than the cost of reading the larger weights.
        if conv and (kind is ConvKind.SAME or batch_size > 1):
            channel_count = min(conv.out_channels, conv.in_channels) if kind is ConvKind.STRIDED else conv.out_channels
            if channel_count > head.MAX_OUT_CHANNELS:
                return conv, kind
    return None


class _WinogradPass(LayoutPass[PixelMajorTensor]):
    def is_entry_node(self, node: ir.Node) -> bool:
        return _match_winograd_conv(node, self.editor.batch_size) is not None

    def match_exit_op(self, node: ir.Node) -> Callable[[PixelMajorTensor], ir.Value] | None:
        conv = patterns.match_conv(node, kernel_sizes=(3,)) or patterns.match_transposed_conv(node)
        return (lambda x: self._lower_head(x, conv)) if conv and conv.out_channels <= head.MAX_OUT_CHANNELS else None

    def match_unary_op(self, node: ir.Node) -> Callable[[PixelMajorTensor], PixelMajorTensor] | None:
        if match := _match_winograd_conv(node, self.editor.batch_size):
            return lambda x: self._lower_conv(x, *match)
        if factors := patterns.match_nearest_upsampling(node):
            return lambda x: x.upsample_nearest(*factors)
        if patterns.match_bilinear_upsampling(node) == (2, 2):
            return resampling.upsample_bilinear_2x
        if patterns.match_max_pool_2x2(node):
            return resampling.apply_max_pool_2x2
        if patterns.match_pixel_shuffle(node):
            return PixelMajorTensor.apply_pixel_shuffle
        if channels := patterns.match_channel_slice(node):
            return lambda x: x.slice_channels(channels)
        if node.op_type == "InstanceNormalization":
            parameters = [array for array in map(get_constant, node.inputs[1:]) if array is not None]
            if len(parameters) == 2:
                scale, bias = (PerChannelValues.from_constant(self.editor, array) for array in parameters)
                epsilon = get_attribute(node, "epsilon", 1e-5)
                return lambda x: x.apply_instance_norm(epsilon).apply_scale(scale).add_bias(bias)
        return None

    def _lower_head(self, x: PixelMajorTensor, conv: Convolution) -> ir.Value:
        description = f"convolutions with at most {head.MAX_OUT_CHANNELS} output channels"
        self.counts[f"{description} replaced by matrix multiplications"] += 1
        return (head.apply_3x3_conv if conv.kernel_size == 3 else head.apply_transposed_conv)(x, conv)

    def _lower_conv(self, x: PixelMajorTensor, conv: Convolution, kind: ConvKind) -> PixelMajorTensor:
        if kind is ConvKind.SAME and is_upsampled(x):
            kind = ConvKind.UPSAMPLED
        self.counts[f"{conv.kernel_size}x{conv.kernel_size} convolutions computed with the Winograd algorithm"] += 1
        self.counts["2x upsampling layers fused into the next convolution"] += kind is ConvKind.UPSAMPLED
        return apply_winograd_conv(x, conv, kind)
