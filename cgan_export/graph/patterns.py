"""Matchers for the operators that the rewrites replace. Each returns None or False unless the match is exact."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import get_attribute, get_chw_shape, get_constant, get_input, get_optional_input


@dataclass(frozen=True)
class Convolution:
    weight: np.ndarray
    """[out_channels, in_channels, k, k], also for a transposed convolution."""
    bias: np.ndarray

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def kernel_size(self) -> int:
        return self.weight.shape[2]


def match_conv(node: ir.Node, kernel_sizes: tuple[int, ...] = (1, 3)) -> Convolution | None:
    """Match a convolution with stride 1 that preserves the height and width."""
    return _match_dense_conv(node, "Conv", kernel_sizes, stride=1)


def match_strided_conv(node: ir.Node) -> Convolution | None:
    """Match a 4x4 convolution with stride 2 that exactly halves the height and width."""
    shape = get_chw_shape(get_input(node, 0)) if node.op_type == "Conv" else None
    return _match_dense_conv(node, "Conv", (4,), stride=2) if shape and shape[1] % 2 == shape[2] % 2 == 0 else None


def match_transposed_conv(node: ir.Node) -> Convolution | None:
    """Match a 4x4 transposed convolution with stride 2 that exactly doubles the height and width."""
    has_output_padding = any(get_attribute(node, "output_padding", [])) or "output_shape" in node.attributes
    return None if has_output_padding else _match_dense_conv(node, "ConvTranspose", (4,), stride=2)


def _match_dense_conv(node: ir.Node, op_type: str, kernel_sizes: tuple[int, ...], stride: int) -> Convolution | None:
    """Match a square kernel with constant weights, one group, no dilation and a padding of (k - 1) // 2."""
    if node.op_type != op_type or get_chw_shape(get_input(node, 0)) is None:
        return None
    weight, bias_input = get_constant(node.inputs[1]), get_optional_input(node, 2)
    if weight is None or weight.shape[2:] not in [(size, size) for size in kernel_sizes]:
        return None
    is_supported = (
        get_attribute(node, "group", 1) == 1
        and get_attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        and set(get_attribute(node, "strides", [1])) == {stride}
        and set(get_attribute(node, "dilations", [1])) == {1}
        and set(get_attribute(node, "pads", [0])) == {(weight.shape[2] - 1) // 2}
    )
    weight = weight.swapaxes(0, 1) if op_type == "ConvTranspose" else weight
    bias = np.zeros(len(weight), np.float32) if bias_input is None else get_constant(bias_input)
    return Convolution(weight, bias) if is_supported and bias is not None else None


def match_max_pool_2x2(node: ir.Node) -> bool:
    """Match a 2x2 MaxPool with stride 2 on a feature map of even height and width."""
    if node.op_type != "MaxPool" or any(output.uses() for output in node.outputs[1:]):
        return False
    shape = get_chw_shape(get_input(node, 0))
    return (
        shape is not None
        and shape[1] % 2 == shape[2] % 2 == 0
        and list(get_attribute(node, "kernel_shape", [])) == list(get_attribute(node, "strides", [])) == [2, 2]
        and set(get_attribute(node, "dilations", [1])) == {1}
        and not any(get_attribute(node, "pads", []))
    )


def match_channel_slice(node: ir.Node) -> range | None:
    """Match a Slice of consecutive channels, and return their indices."""
    if node.op_type != "Slice" or (shape := get_chw_shape(get_input(node, 0))) is None:
        return None
    start, stop, axes, step = (get_constant(get_optional_input(node, index)) for index in range(1, 5))
    if start is None or stop is None or axes is None or axes.tolist() not in ([1], [-3]):
        return None
    has_unit_step = get_optional_input(node, 4) is None or (step is not None and step.tolist() == [1])
    return range(shape[0])[int(start[0]) : int(stop[0])] or None if has_unit_step else None


def match_pixel_shuffle(node: ir.Node) -> bool:
    """Match a 2x DepthToSpace in DCR mode, in which each quarter of the channels gives one pixel of a 2x2 block."""
    return (
        node.op_type == "DepthToSpace"
        and get_attribute(node, "blocksize", 0) == 2
        and get_attribute(node, "mode", "DCR") == "DCR"
    )


def match_nearest_upsampling(node: ir.Node) -> tuple[int, int] | None:
    """Match a Resize that repeats each pixel, and return its integer factors (height, width)."""
    rounds_down = get_attribute(node, "nearest_mode", "round_prefer_floor") == "floor"
    return _match_upsampling(node, "nearest", ("asymmetric",)) if rounds_down else None


def match_bilinear_upsampling(node: ir.Node) -> tuple[int, int] | None:
    """Match a bilinear Resize with `align_corners=False`, and return its integer factors (height, width)."""
    return _match_upsampling(node, "linear", ("half_pixel", "pytorch_half_pixel"))


def _match_upsampling(node: ir.Node, mode: str, coordinate_modes: tuple[str, ...]) -> tuple[int, int] | None:
    if node.op_type != "Resize" or get_attribute(node, "mode", "nearest") != mode or "axes" in node.attributes:
        return None
    in_shape, out_shape = get_chw_shape(get_input(node, 0)), get_chw_shape(node.outputs[0])
    if get_attribute(node, "coordinate_transformation_mode", "half_pixel") not in coordinate_modes:
        return None
    if in_shape is None or out_shape is None or in_shape[0] != out_shape[0] or get_attribute(node, "antialias", 0):
        return None
    factors = out_shape[1] // in_shape[1], out_shape[2] // in_shape[2]
    # A scale of 2.1 also resizes 4 px to 8 px, but reads other pixels than a scale of 2.
    scales = get_constant(get_optional_input(node, 2))
    is_exact = get_optional_input(node, 3) is not None or (scales is not None and scales.tolist() == [1, 1, *factors])
    return factors if is_exact and out_shape[1:] == (factors[0] * in_shape[1], factors[1] * in_shape[2]) else None
