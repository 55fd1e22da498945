"""Bilinear upsampling and max pooling in the pixel-major layout. Both commute with the deferred bias."""

from dataclasses import replace

import numpy as np

from cgan_export.rewrites.winograd.pixel_major import PixelMajorTensor, gather_rows
from cgan_export.rewrites.winograd.tiles import build_tiled_index, extract_tiles, get_tile_order, transform_both_axes

_INPUT_TILE_SIZE = 4
_ELEMENTS_PER_CHUNK = 2**15  # Per image.


def upsample_bilinear_2x(x: PixelMajorTensor) -> PixelMajorTensor:
    """On each axis, an output is 3/4 of the nearest input plus 1/4 of the next nearest. Edges are replicated."""
    editor, (height, width), step, tile_size = x.editor, x.index.shape, _INPUT_TILE_SIZE, 2 * _INPUT_TILE_SIZE
    tile_rows, tile_columns = -(-height // step), -(-width // step)
    index = np.pad(x.index, ((1, tile_rows * step + 1 - height), (1, tile_columns * step + 1 - width)), mode="edge")
    centers = (get_tile_order(tile_size) + 0.5) / 2 + 0.5
    matrix = (1 - np.abs(centers[:, None] - np.arange(step + 2))).clip(0)

    source, tiles = x.concat_chunks(), extract_tiles(index, step + 2)
    chunk_count = min(-(-len(tiles) * tile_size**2 * x.channel_count // _ELEMENTS_PER_CHUNK), len(tiles))
    groups = np.array_split(np.arange(len(tiles)), chunk_count)
    row_counts, chunks = tuple(tile_size**2 * len(group) for group in groups), []
    for group, row_count in zip(groups, row_counts, strict=True):
        result = transform_both_axes(editor, matrix, gather_rows(editor, source, tiles[group].T))
        chunks.append(editor.reshape(result, row_count, -1, x.channel_count))
    index = build_tiled_index(groups, tile_size, tile_rows, tile_columns)[: 2 * height, : 2 * width]
    return replace(x, chunks=tuple(chunks), row_counts=row_counts, index=index)


def apply_max_pool_2x2(x: PixelMajorTensor) -> PixelMajorTensor:
    editor, source = x.editor, x.concat_chunks()
    corners = [x.index[row::2, column::2] for row, column in np.ndindex(2, 2)]
    maximum = editor.add_op("Max", *(gather_rows(editor, source, corner) for corner in corners))
    row_count = corners[0].size
    return replace(x, chunks=(maximum,), row_counts=(row_count,), index=np.arange(row_count).reshape(corners[0].shape))
