"""Replaces nearest 2x upsampling followed by a convolution with a convolution at the input resolution.

For a kernel w of size K, output pixel 2i + p reads the input through a kernel that depends only on the phase p:

    the tap for input i + t = the sum of w[k] over the k with floor((p + k - K // 2) / 2) = t

A 5x5 kernel becomes four 3x3 kernels. A 3x3 kernel becomes four 2x2 kernels: 4 multiplications per pixel instead of 9.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import GraphEditor, annotate_shape, get_chw_shape, get_input
from cgan_export.graph.patterns import Convolution, match_conv, match_nearest_upsampling

_Builder = Callable[[GraphEditor, ir.Value, Convolution], ir.Value]


def fuse_5x5_as_sub_pixel(editor: GraphEditor) -> dict[str, int]:
    """Use a 3x3 convolution with four times the channels and DepthToSpace, which the Winograd lowering supports."""
    count = _fuse_upsampling(editor, 5, _build_sub_pixel_conv)
    return {"2x upsampling + 5x5 convolution pairs replaced by sub-pixel convolutions": count}


def fuse_3x3_as_sub_pixel(editor: GraphEditor) -> dict[str, int]:
    """Use a 2x2 convolution with four times the channels, for runtimes whose only fast operator is Conv."""
    count = _fuse_upsampling(editor, 3, _build_sub_pixel_conv)
    return {"2x upsampling + 3x3 convolution pairs replaced by sub-pixel convolutions": count}


def fuse_3x3_as_transposed(editor: GraphEditor) -> dict[str, int]:
    """Use a 4x4 transposed convolution, which needs no separate pass to interleave the phases."""
    count = _fuse_upsampling(editor, 3, _build_transposed_conv)
    return {"2x upsampling + 3x3 convolution pairs replaced by transposed convolutions": count}


def _fuse_upsampling(editor: GraphEditor, kernel_size: int, build_replacement: _Builder) -> int:
    count = 0
    for node in list(editor.graph):
        conv = match_conv(node, kernel_sizes=(kernel_size,))
        resize = get_input(node, 0).producer() if conv else None
        if conv and resize and match_nearest_upsampling(resize) == (2, 2):
            editor.replace_value(node.outputs[0], build_replacement(editor, get_input(resize, 0), conv))
            count += 1
    return count


def _build_sub_pixel_conv(editor: GraphEditor, x: ir.Value, conv: Convolution) -> ir.Value:
    """With a 3x3 kernel, pixels 2i - 1 and 2i read the same two inputs, so the result is padded and then cropped."""
    (_, height, width), offset = get_chw_shape(x) or (0, 0, 0), int(conv.kernel_size == 3)
    phase, tap, k = np.ogrid[:2, : 3 - offset, : conv.kernel_size]
    taps = ((phase - offset + k - conv.kernel_size // 2) // 2 == tap - 1).astype(np.float32)
    weight = np.einsum("ptk,qul,oikl->pqoitu", taps, taps, conv.weight, optimize=True)
    phases = editor.add_op("Conv", x, weight.reshape(-1, *weight.shape[3:]), np.tile(conv.bias, 4), pads=[1] * 4)
    annotate_shape(phases, 4 * conv.out_channels, height + offset, width + offset)
    if not offset:
        return editor.add_op("DepthToSpace", phases, blocksize=2, mode="DCR")
    # onnxruntime stores int8 feature maps channels-last, so the first and last Transpose cancel those that it inserts.
    blocks = editor.add_op("Transpose", phases, perm=[0, 2, 3, 1])
    blocks = editor.reshape(blocks, -1, width + 1, 2, 2 * conv.out_channels)
    padded = editor.add_op("Transpose", blocks, perm=[0, 2, 1, 3])
    padded = editor.reshape(padded, -1, 2 * height + 2, 2 * width + 2, conv.out_channels)
    cropped = editor.add_op("Slice", padded, np.array([1, 1]), np.array([-1, -1]), np.array([1, 2]))
    return editor.add_op("Transpose", cropped, perm=[0, 3, 1, 2])


def _build_transposed_conv(editor: GraphEditor, x: ir.Value, conv: Convolution) -> ir.Value:
    box_filter = (np.eye(4, 3) + np.eye(4, 3, -1))[::-1]
    weight = np.einsum("tk,ul,oikl->iotu", box_filter, box_filter, conv.weight, optimize=True)
    return editor.add_op("ConvTranspose", x, weight, conv.bias, strides=[2, 2], pads=[1] * 4)
