"""Convolutions with very few output channels, such as a generator's last layer.

Winograd's transforms would cost more than they save. Instead, one matrix multiplication computes the contribution of
every tap to every output channel (27 columns for 3x3 to RGB), and the contributions are summed at their offsets.
"""

import numpy as np
import onnx_ir as ir

from cgan_export.graph.patterns import Convolution
from cgan_export.rewrites.winograd.pixel_major import PixelMajorTensor, convert_rows_to_nchw

MAX_OUT_CHANNELS = 4


def apply_3x3_conv(x: PixelMajorTensor, conv: Convolution) -> ir.Value:
    """Return the output of a 3x3 convolution in NCHW."""
    editor, out_channels = x.editor, conv.out_channels
    x = x.prepare_for_conv(_unroll_taps(conv))
    planes = _compute_tap_planes(x, conv)
    taps = [_slice_tap(x, planes, tap, out_channels, *offset) for tap, offset in enumerate(np.ndindex(3, 3))]
    return editor.add_op("Add", editor.add_op("Sum", *taps), x.propagate_bias(conv).to_nchw(out_channels))


def apply_transposed_conv(x: PixelMajorTensor, conv: Convolution) -> ir.Value:
    """Return the output of a 4x4 transposed convolution with stride 2 in NCHW.

    Along each axis, output 2i + p uses the taps 3 - p and 1 - p.
    """
    editor, (height, width), out_channels = x.editor, x.index.shape, conv.out_channels
    planes, phases = _compute_tap_planes(x.materialize_bias(), conv), []
    for row, column in np.ndindex(2, 2):
        taps = [
            _slice_tap(x, planes, 4 * (3 - row - 2 * dy) + 3 - column - 2 * dx, out_channels, row + dy, column + dx)
            for dy, dx in np.ndindex(2, 2)
        ]
        phases.append(editor.reshape(editor.add_op("Sum", *taps), 1, -1))
    # A 2D Transpose interleaves the columns, and a Concat of complete lines interleaves the rows.
    lines = [editor.add_op("Transpose", editor.add_op("Concat", *pair, axis=0)) for pair in (phases[:2], phases[2:])]
    image = editor.add_op("Concat", *(editor.reshape(line, -1, 2 * width) for line in lines), axis=1)
    image = editor.reshape(image, -1, out_channels, 2 * height, 2 * width)
    return editor.add_op("Add", image, conv.bias[:, None, None])


def _unroll_taps(conv: Convolution) -> Convolution:
    """Return a 1x1 convolution with one output channel per tap and output channel of `conv`."""
    weight = conv.weight.transpose(2, 3, 0, 1).reshape(-1, conv.in_channels, 1, 1)
    return Convolution(weight, np.zeros(len(weight)))


def _compute_tap_planes(x: PixelMajorTensor, conv: Convolution) -> ir.Value:
    """Return the contributions of the taps as [N, taps x out_channels, H + 2, W + 2], without the bias."""
    contributions, (height, width) = x.apply_1x1_conv(_unroll_taps(conv)), x.index.shape
    rows, index = contributions.pad_with_zeros(height + 2, width + 2)
    return convert_rows_to_nchw(x.editor, rows, index, contributions.channel_count)


def _slice_tap(x: PixelMajorTensor, planes: ir.Value, tap: int, out_channels: int, top: int, left: int) -> ir.Value:
    starts = np.array([tap * out_channels, top, left])
    stops = starts + np.array([out_channels, *x.index.shape])
    return x.editor.add_op("Slice", planes, starts, stops, np.array([1, 2, 3]))
