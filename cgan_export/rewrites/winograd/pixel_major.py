"""The pixel-major layout: feature maps as [pixel, batch, channel], with the pixels in any order known at export.

A row is the [N, C] slice of one pixel. In this layout a Gather copies contiguous rows, a per-class scale is a simple
broadcast, and nearest upsampling or cropping only changes which row a pixel refers to.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import GraphEditor
from cgan_export.graph.patterns import Convolution
from cgan_export.graph.per_channel import PerChannelValues
from cgan_export.rewrites.winograd.transforms import ConvKind

_ELEMENT_TO_WEIGHT_COST_RATIO = 3  # Per image, adding the bias to one element costs about as much as three weights.
_MAX_DEFERRED_BIAS = 100  # Normalized activations have a magnitude of about 1.
_MAX_DEFERRED_LAYER_COUNT = 6  # For a bias whose magnitude is known only at run time.


@dataclass(frozen=True, eq=False)
class PixelMajorTensor:
    """Pixel (y, x) is row `index[y, x]` of the concatenated `chunks`, plus `bias`."""

    editor: GraphEditor
    chunks: tuple[ir.Value, ...]
    """Each is [rows, N, C]. A chunk passes through all steps of a layer while it is in the cache."""
    row_counts: tuple[int, ...]
    index: np.ndarray
    channel_count: int
    bias: PerChannelValues
    """Its addition is deferred, because most operators can propagate it at no cost."""

    @classmethod
    def from_nchw(cls, editor: GraphEditor, value: ir.Value, shape: tuple[int, int, int]) -> "PixelMajorTensor":
        channel_count, height, width = shape
        flat = editor.add_op("Transpose", editor.reshape(value, -1, height * width), perm=[1, 0])
        index = np.arange(height * width).reshape(height, width)
        chunks = (editor.reshape(flat, index.size, -1, channel_count),)
        return cls(editor, chunks, (index.size,), index, channel_count, PerChannelValues.from_constant(editor, 0))

    def to_nchw(self) -> ir.Value:
        rows = self.materialize_bias().concat_chunks()
        return convert_rows_to_nchw(self.editor, rows, self.index, self.channel_count)

    def apply_op(self, op_type: str, *operands: ir.Value, **attributes: Any) -> "PixelMajorTensor":
        """Apply one operator to every chunk. `bias` is unchanged."""
        chunks = tuple(self.editor.add_op(op_type, chunk, *operands, **attributes) for chunk in self.chunks)
        return replace(self, chunks=chunks)

    def concat_chunks(self, *extra_chunks: ir.Value) -> ir.Value:
        chunks = (*self.chunks, *extra_chunks)
        return chunks[0] if len(chunks) == 1 else self.editor.add_op("Concat", *chunks, axis=0)

    def pad_with_zeros(self, height: int, width: int) -> tuple[ir.Value, np.ndarray]:
        """Return the rows, and an index [height, width] with the feature map at offset (1, 1) and padding around it.

        The padding refers to one extra row. That row contains -`bias`, so that it is zero once `bias` is added.
        """
        padding_row = self.editor.reshape((-self.bias).to_nc(self.channel_count), 1, -1, self.channel_count)
        index = np.full((height, width), sum(self.row_counts))
        index[1 : 1 + self.index.shape[0], 1 : 1 + self.index.shape[1]] = self.index
        return self.concat_chunks(padding_row), index

    def materialize_bias(self) -> "PixelMajorTensor":
        """Add `bias` to the chunks, and return a tensor whose `bias` is zero."""
        x = self if self.bias.equals(0) else self.apply_op("Add", self.bias.to_nc(self.channel_count))
        return replace(x, bias=PerChannelValues.from_constant(self.editor, 0))

    def add_bias(self, bias: PerChannelValues) -> "PixelMajorTensor":
        return replace(self, bias=self.bias + bias)

    def apply_scale(self, scale: PerChannelValues) -> "PixelMajorTensor":
        if scale.equals(1):
            return self
        return replace(self.apply_op("Mul", scale.to_nc(self.channel_count)), bias=self.bias * scale)

    def apply_relu(self) -> "PixelMajorTensor":
        """relu(x + b) = max(x, -b) + b, which takes one pass over the feature map instead of two."""
        if self.bias.equals(0):
            return self.apply_op("Relu")
        return self.apply_op("Max", (-self.bias).to_nc(self.channel_count))

    def upsample_nearest(self, height_factor: int, width_factor: int) -> "PixelMajorTensor":
        return replace(self, index=self.index.repeat(height_factor, axis=0).repeat(width_factor, axis=1))

    def subsample(self, stride: int) -> "PixelMajorTensor":
        return replace(self, index=self.index[::stride, ::stride])

    def slice_channels(self, channels: range) -> "PixelMajorTensor":
        x = self.materialize_bias() if self.bias.table is None else self
        assert x.bias.table is not None
        bias = np.broadcast_to(x.bias.table, (len(x.bias.table), x.channel_count))[:, channels]
        chunks = tuple(self.editor.slice(chunk, 2, channels.start, channels.stop) for chunk in x.chunks)
        return replace(x, chunks=chunks, channel_count=len(channels), bias=PerChannelValues(self.editor, bias))

    def apply_pixel_shuffle(self) -> "PixelMajorTensor":
        """Expand each pixel to a 2x2 block, whose pixels are the four quarters of its channels."""
        editor, x = self.editor, self.materialize_bias()
        chunks = tuple(
            quarter
            for chunk in x.chunks
            for quarter in editor.add_node("Split", chunk, output_count=4, axis=2, num_outputs=4)
        )
        # The size and the first row of each pixel's chunk.
        sizes, starts = (
            np.repeat(values, x.row_counts)[x.index] for values in (x.row_counts, np.cumsum([0, *x.row_counts[:-1]]))
        )
        index = (x.index + 3 * starts)[:, None, :, None] + sizes[:, None, :, None] * np.arange(4).reshape(2, 1, 2)
        row_counts, index = tuple(np.repeat(x.row_counts, 4).tolist()), index.reshape(2 * len(x.index), -1)
        return PixelMajorTensor(editor, chunks, row_counts, index, x.channel_count // 4, x.bias)

    def prepare_for_conv(self, conv: Convolution) -> "PixelMajorTensor":
        """Materialize the bias if that is better than propagating it through `conv`.

        No ReLU limits a deferred bias, so over many layers it can exceed the activations enough to cause rounding
        errors. The narrow input of a bottleneck's last layer is the cheapest point at which to add it. Propagating a
        bias that is not a table costs a matrix multiplication, which is more than adding it to a small feature map.
        """
        if (table := self.bias.table) is None:
            is_small = _ELEMENT_TO_WEIGHT_COST_RATIO * sum(self.row_counts) < conv.out_channels
            should_materialize = self.bias.layer_count >= _MAX_DEFERRED_LAYER_COUNT or is_small
        else:
            should_materialize = np.abs(table).max() > _MAX_DEFERRED_BIAS
        is_bottleneck = conv.kernel_size == 1 and 2 * conv.in_channels <= conv.out_channels
        return self.materialize_bias() if should_materialize or is_bottleneck else self

    def propagate_bias(self, conv: Convolution, taps: ir.Value | None = None) -> PerChannelValues:
        """Return the deferred bias of the output of `conv`, whose input must be padded by `pad_with_zeros`.

        `taps` [k x k, in x out] is the layer's stored weight. If it is given, the runtime sums it over the kernel at
        load time, so that the file does not store the sum too.
        """
        editor, bias, summed_weight = self.editor, self.bias, conv.weight.sum(axis=(2, 3), dtype=np.float64).T
        if bias.table is not None:
            table = np.broadcast_to(bias.table, (len(bias.table), self.channel_count))
            propagated = PerChannelValues(editor, table @ summed_weight)
        else:
            ones, shape = np.ones((1, conv.kernel_size**2)), summed_weight.shape
            weight = editor.reshape(editor.add_op("MatMul", ones, taps), *shape) if taps else summed_weight
            propagated = PerChannelValues(editor, editor.add_op("MatMul", bias.data, weight), bias.layer_count + 1)
        return propagated + PerChannelValues.from_constant(editor, conv.bias)

    def apply_1x1_conv(self, conv: Convolution) -> "PixelMajorTensor":
        x, weight = self.prepare_for_conv(conv), self.editor.add_constant(conv.weight[:, :, 0, 0].T)
        return replace(x.apply_op("MatMul", weight), channel_count=conv.out_channels, bias=x.propagate_bias(conv))

    def _map_rows_to(self, other: "PixelMajorTensor") -> np.ndarray | None:
        """Return, for each row of `self`, the row of `other` at the same pixel, or -1 if no pixel refers to the row.

        Return None if pixels that share a row of `self` have different rows in `other`.
        """
        row_mapping = np.full(sum(self.row_counts), -1)
        row_mapping[self.index] = other.index
        return row_mapping if np.array_equal(row_mapping[self.index], other.index) else None

    def _make_contiguous(self) -> "PixelMajorTensor":
        """Return a copy with one row per pixel, in raster order."""
        rows, size = gather_rows(self.editor, self.concat_chunks(), self.index), self.index.size
        return replace(self, chunks=(rows,), row_counts=(size,), index=np.arange(size).reshape(self.index.shape))

    def _apply_binary_op(self, other: "PixelMajorTensor", op_type: str) -> "PixelMajorTensor":
        """Apply Add or Mul without the biases, in the row order of whichever operand can represent the result."""
        editor, row_mapping = self.editor, self._map_rows_to(other)
        if row_mapping is None:
            first, second = (self._make_contiguous(), other) if other._map_rows_to(self) is None else (other, self)
            return first._apply_binary_op(second, op_type)
        if self._has_same_order(other):
            pairs = zip(self.chunks, other.chunks, strict=True)
            return replace(self, chunks=tuple(editor.add_op(op_type, *pair) for pair in pairs))
        source, results = other.concat_chunks(), []
        for chunk, indices in zip(self.chunks, self._split_by_chunk(row_mapping), strict=True):
            chunk_shape, unique_indices = _compress_indices(indices)
            rows = editor.reshape(gather_rows(editor, source, unique_indices.clip(0)), *unique_indices.shape[:3], -1)
            result = editor.add_op(op_type, editor.reshape(chunk, *chunk_shape, -1), rows)
            results.append(editor.reshape(result, len(indices), -1, self.channel_count))
        return replace(self, chunks=tuple(results))

    def _has_same_order(self, other: "PixelMajorTensor") -> bool:
        return self.row_counts == other.row_counts and np.array_equal(self.index, other.index)

    def _split_by_chunk(self, per_row_values: np.ndarray) -> list[np.ndarray]:
        return np.split(per_row_values, np.cumsum(self.row_counts)[:-1])

    def add(self, other: "PixelMajorTensor") -> "PixelMajorTensor":
        return replace(self._apply_binary_op(other, "Add"), bias=self.bias + other.bias)

    def multiply(self, other: "PixelMajorTensor") -> "PixelMajorTensor":
        return self.materialize_bias()._apply_binary_op(other.materialize_bias(), "Mul")

    def concat_channels(self, other: "PixelMajorTensor") -> "PixelMajorTensor":
        x, other, editor = self.materialize_bias(), other.materialize_bias(), self.editor
        x = x._make_contiguous() if x._map_rows_to(other) is None else x
        other_chunks, row_mapping = other.chunks, x._map_rows_to(other)
        if row_mapping is not None and not x._has_same_order(other):
            source, chunk_indices = other.concat_chunks(), x._split_by_chunk(row_mapping)
            other_chunks = tuple(gather_rows(editor, source, indices.clip(0)) for indices in chunk_indices)
        chunks = tuple(editor.add_op("Concat", *pair, axis=2) for pair in zip(x.chunks, other_chunks, strict=True))
        return replace(x, chunks=chunks, channel_count=x.channel_count + other.channel_count)

    def apply_instance_norm(self, epsilon: float) -> "PixelMajorTensor":
        """The bias cancels. The mean is subtracted first, since E[x^2] - E[x]^2 is inaccurate on constant images."""
        editor = self.editor
        pixel_counts = np.bincount(self.index.ravel(), minlength=sum(self.row_counts))
        row_weights = self._split_by_chunk(pixel_counts / self.index.size)

        def compute_mean(chunks: Sequence[ir.Value]) -> ir.Value:
            partial_sums = [
                editor.add_op("MatMul", weights[None], editor.reshape(chunk, len(weights), -1))
                for weights, chunk in zip(row_weights, chunks, strict=True)
            ]
            return editor.reshape(editor.add_op("Sum", *partial_sums), -1, self.channel_count)

        centered = self.apply_op("Sub", compute_mean(self.chunks))
        centered = replace(centered, bias=PerChannelValues.from_constant(editor, 0))
        variance = compute_mean([editor.add_op("Mul", chunk, chunk) for chunk in centered.chunks])
        std = editor.add_op("Sqrt", editor.add_op("Add", variance, np.array(epsilon)))
        return centered.apply_scale(PerChannelValues(editor, editor.add_op("Reciprocal", std)))


def _compress_indices(indices: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the leading dimensions of a shape for `indices`, and a smaller array that broadcasts to that shape.

    An index of -1 matches any row. A Winograd chunk lists a tile's even pixels before its odd pixels on both axes, so
    the rows of an upsampled shortcut repeat along axes 0 and 2 of [2, tile_size / 2, 2, -1].
    """
    for half_size in (tile_size // 2 for tile_size in ConvKind.UPSAMPLED.tile_sizes):
        if len(indices) % (4 * half_size) == 0:
            blocks = indices.reshape(2, half_size, 2, -1)
            unique_indices = blocks.max(axis=(0, 2), keepdims=True)
            if ((blocks == unique_indices) | (blocks < 0)).all():
                return blocks.shape[:3], unique_indices
    return (1, 1, 1), indices.reshape(1, 1, 1, -1)


def gather_rows(editor: GraphEditor, rows: ir.Value, indices: np.ndarray) -> ir.Value:
    """Return `rows[indices.ravel()]`."""
    return editor.add_op("Gather", rows, indices.ravel().astype(np.int32))


def convert_rows_to_nchw(editor: GraphEditor, rows: ir.Value, index: np.ndarray, channel_count: int) -> ir.Value:
    """Use a two-dimensional Transpose, which is the only fast one in onnxruntime."""
    flat = editor.reshape(gather_rows(editor, rows, index), index.size, -1)
    return editor.reshape(editor.add_op("Transpose", flat, perm=[1, 0]), -1, channel_count, *index.shape)
