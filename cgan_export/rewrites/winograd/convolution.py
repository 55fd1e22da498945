"""A Winograd convolution in the pixel-major layout.

For T tiles and P multiplications per tile and channel pair, the steps and their output shapes are:

    Gather             the pixels of the tiles                     [pixels per tile, T x N x in]
    input transform    MatMul with a constant matrix               [P, T x N, in]
    multiplication     MatMul with the transformed weights         [P, T x N, out]
    output transform   MatMul with a constant matrix               [pixels per tile x T, N, out]

The result stays in tile order, which the indices of the next Gather account for. To keep intermediate results in the
cache, a layer with few channels processes a few tiles at a time, and one with many channels processes one row of the
transformed tile at a time.

The file stores the untransformed weights. The runtime transforms them once, during constant folding at load time.
"""

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import GraphEditor
from cgan_export.graph.patterns import Convolution
from cgan_export.rewrites.winograd import cost_model
from cgan_export.rewrites.winograd.pixel_major import PixelMajorTensor, gather_rows
from cgan_export.rewrites.winograd.tiles import (
    build_tiled_index,
    extract_tiles,
    extract_windows,
    get_tile_order,
    transform_both_axes,
    transform_first_axis,
)
from cgan_export.rewrites.winograd.transforms import ConvKind, Transforms, compute_transforms


def is_upsampled(x: PixelMajorTensor) -> bool:
    """Return whether the pixels of every 2x2 block refer to the same row."""
    return np.array_equal(x.index, x.subsample(2).upsample_nearest(2, 2).index)


def apply_winograd_conv(x: PixelMajorTensor, conv: Convolution, kind: ConvKind) -> PixelMajorTensor:
    editor, in_channels, out_channels = x.editor, conv.in_channels, conv.out_channels
    # A transposed convolution would turn a deferred bias into a checkerboard pattern, which is not per-channel.
    x = x.materialize_bias() if kind is ConvKind.TRANSPOSED else x.prepare_for_conv(conv)
    height, width = (side * (1 + (kind is ConvKind.TRANSPOSED)) for side in x.index.shape)
    schedule = cost_model.choose_schedule(
        height, width, in_channels, out_channels, kind, editor.high_precision, editor.batch_size
    )
    tile_size = schedule.tile_size
    tile_rows, tile_columns = -(-height // tile_size), -(-width // tile_size)
    transforms = compute_transforms(tile_size, kind)
    input_step, output_size = transforms.input.shape[1] - 2, len(transforms.output)

    conv_input = x.subsample(2) if kind is ConvKind.UPSAMPLED else x
    source, index = conv_input.pad_with_zeros(tile_rows * input_step + 2, tile_columns * input_step + 2)
    builder, tile_indices = _LayerBuilder(editor, conv, transforms), np.arange(tile_rows * tile_columns)
    if schedule.is_prepacked:
        groups, results = [tile_indices], [builder.build_prepacked(source, index)]
    else:
        groups = np.array_split(tile_indices, min(schedule.chunk_count, len(tile_indices)))
        results = builder.build_batched(source, index, groups)

    row_counts = tuple(output_size**2 * len(group) for group in groups)
    chunks = tuple(
        editor.reshape(result, count, -1, out_channels) for result, count in zip(results, row_counts, strict=True)
    )
    index = build_tiled_index(groups, output_size, tile_rows, tile_columns)
    index = index[: height * output_size // tile_size, : width * output_size // tile_size]
    return PixelMajorTensor(editor, chunks, row_counts, index, out_channels, x.propagate_bias(conv, builder.taps))


class _LayerBuilder:
    """Both methods read the padded feature map `source[index]` and give [size, size, tiles, N, out_channels]."""

    def __init__(self, editor: GraphEditor, conv: Convolution, transforms: Transforms) -> None:
        self._editor, self._input_transform = editor, transforms.input
        self._output_transform = transforms.output[get_tile_order(len(transforms.output))]
        self._weight_transform = np.kron(transforms.weight, transforms.weight)
        self._in_channels, self._out_channels = conv.in_channels, conv.out_channels
        self.taps = editor.add_constant(conv.weight.transpose(2, 3, 1, 0).reshape(conv.kernel_size**2, -1))

    def build_batched(self, source: ir.Value, index: np.ndarray, groups: list[np.ndarray]) -> list[ir.Value]:
        """Use one batched MatMul for each group of tiles."""
        editor, point_count = self._editor, len(self._weight_transform)
        tiles = extract_tiles(index, self._input_transform.shape[1])
        weights = editor.add_op("MatMul", self._weight_transform, self.taps)
        weights = editor.reshape(weights, point_count, self._in_channels, self._out_channels)
        results = []
        for group in groups:
            value = transform_both_axes(editor, self._input_transform, gather_rows(editor, source, tiles[group].T))
            value = editor.add_op("MatMul", editor.reshape(value, point_count, -1, self._in_channels), weights)
            results.append(transform_both_axes(editor, self._output_transform, value))
        return results

    def build_prepacked(self, source: ir.Value, index: np.ndarray) -> ir.Value:
        """Transform full-width strips vertically, then each row horizontally. Multiply, and transform back."""
        editor, (point_count, window_size) = self._editor, self._input_transform.shape
        strips = extract_windows(index, window_size, axis=0).transpose(2, 0, 1)
        strip_index = np.arange(point_count * strips[0].size).reshape(point_count, *strips[0].shape)
        transformed = transform_first_axis(editor, self._input_transform, gather_rows(editor, source, strips))
        transformed = editor.reshape(transformed, strip_index.size, -1)
        weight_transforms, results = self._weight_transform.reshape(point_count, point_count, 1, -1), []
        for row_index, row_transforms in zip(strip_index, weight_transforms, strict=True):
            value = gather_rows(editor, transformed, extract_windows(row_index, window_size, axis=1).transpose(2, 0, 1))
            value = editor.reshape(transform_first_axis(editor, self._input_transform, value), -1, self._in_channels)
            inputs = editor.add_node("Split", value, output_count=point_count, axis=0, num_outputs=point_count)
            weights = (
                editor.reshape(editor.add_op("MatMul", transform, self.taps), self._in_channels, -1)
                for transform in row_transforms
            )
            outputs = [editor.add_op("MatMul", *pair) for pair in zip(inputs, weights, strict=True)]
            value = editor.add_op("Concat", *outputs, axis=0)
            results.append(transform_first_axis(editor, self._output_transform, value))
        return transform_first_axis(editor, self._output_transform, editor.add_op("Concat", *results, axis=0))
