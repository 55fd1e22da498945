"""Splits a pixel-major feature map into overlapping tiles, and applies a small matrix along the axes of each tile."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from cgan_export.graph.editor import GraphEditor
from cgan_export.rewrites.winograd.cost_model import is_separable_faster


def extract_windows(index: np.ndarray, window_size: int, axis: int) -> np.ndarray:
    """Split `axis` into windows that overlap by two pixels. A new last axis contains the pixels of each window."""
    windows = sliding_window_view(index, window_size, axis=axis)
    return windows.take(range(0, windows.shape[axis], window_size - 2), axis=axis)


def extract_tiles(index: np.ndarray, window_size: int) -> np.ndarray:
    """Return the row indices that each tile reads, as [tiles, window_size x window_size]."""
    strips = extract_windows(index, window_size, axis=0)
    return extract_windows(strips, window_size, axis=1).reshape(-1, window_size**2)


def get_tile_order(size: int) -> np.ndarray:
    """Return the order of a tile's outputs on each axis.

    Even pixels precede odd pixels, so that `PixelMajorTensor.add` can broadcast an upsampled shortcut.
    """
    return np.r_[0:size:2, 1:size:2]


def build_tiled_index(groups: Sequence[np.ndarray], size: int, tile_rows: int, tile_columns: int) -> np.ndarray:
    """Return each pixel's row, given that each group of tiles produces the rows [size, size, tiles] in tile order."""
    index, offset, order = np.empty((tile_rows * tile_columns, size, size), np.int64), 0, get_tile_order(size)
    for group in groups:
        row_indices = offset + np.arange(size * size * len(group)).reshape(size, size, -1)
        index[np.ix_(group, order, order)] = row_indices.transpose(2, 0, 1)
        offset += row_indices.size
    grid = index.reshape(tile_rows, tile_columns, size, size).transpose(0, 2, 1, 3)
    return grid.reshape(tile_rows * size, tile_columns * size)


def transform_first_axis(editor: GraphEditor, matrix: np.ndarray, value: ir.Value) -> ir.Value:
    return editor.add_op("MatMul", matrix, editor.reshape(value, matrix.shape[1], -1))


def transform_both_axes(editor: GraphEditor, matrix: np.ndarray, value: ir.Value) -> ir.Value:
    if not is_separable_faster(*matrix.shape):
        return transform_first_axis(editor, np.kron(matrix, matrix), value)
    value = transform_first_axis(editor, matrix, value)
    return editor.add_op("MatMul", matrix, editor.reshape(value, *matrix.shape, -1))
