"""Chooses the schedule of a Winograd convolution from an estimate of each candidate's run time.

Larger tiles need fewer multiplications, but have more expensive transforms and larger transformed weights. The
constants were fitted to timings of layers and complete generators in onnxruntime on AVX-512. They are fixed, so that an
export does not depend on the machine's load.
"""

from dataclasses import dataclass
from itertools import product

from cgan_export.rewrites.winograd.transforms import ConvKind, compute_transforms

_MULTIPLY_ADD_NS = 1 / 115
_READ_OR_WRITE_NS = 0.075
_COPY_NS = 0.02
_OPERATOR_OVERHEAD_NS = 450
_WEIGHT_FETCH_NS = 0.2
_WEIGHT_PACK_NS = 0.12
_SPLIT_AND_CONCAT_NS = 0.05
# Data movement slows down as an intermediate result exceeds the cache, until memory bandwidth is the limit.
_CACHE_ELEMENT_COUNT = 1.2e6
_MAX_SLOWDOWN = 3.4
_PREPACKED_EFFECTIVE_CHUNK_COUNT = 2.2  # Processing row by row uses as much cache as this many chunks would.
_MAX_HIGH_PRECISION_TILE_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class Schedule:
    tile_size: int
    chunk_count: int
    is_prepacked: bool
    """Whether each interpolation point has its own 2D MatMul, instead of one batched MatMul for all points.

    onnxruntime prepacks only 2D weights. Each MatMul gets its own packed copy, so a prepacked layer has one chunk.
    """


def choose_schedule(
    height: int, width: int, in_channels: int, out_channels: int, kind: ConvKind, high_precision: bool, batch_size: int
) -> Schedule:
    """Return the cheapest schedule. `height` and `width` are those of the larger of the layer's input and output.

    `high_precision` restricts 3x3 kernels to small tiles, which have smaller rounding errors. With a `batch_size` of 1,
    the cores share each operator, which is efficient only for large operators, so the layer is not prepacked.
    """
    costs = {}
    for tile_size in kind.tile_sizes:
        if high_precision and kind in (ConvKind.SAME, ConvKind.UPSAMPLED) and tile_size > _MAX_HIGH_PRECISION_TILE_SIZE:
            break
        tile_count = -(-height // tile_size) * -(-width // tile_size)
        chunk_counts = [2**power for power in range(tile_count.bit_length())]
        for chunk_count, is_prepacked in [*product(chunk_counts, [False]), *([] if batch_size == 1 else [(1, True)])]:
            schedule = Schedule(tile_size=tile_size, chunk_count=chunk_count, is_prepacked=is_prepacked)
            costs[schedule] = _estimate_layer_ns(schedule, tile_count * batch_size, in_channels, out_channels, kind)
    return min(costs, key=costs.__getitem__)


def is_separable_faster(out_size: int, in_size: int) -> bool:
    """Return whether a transform [out_size, in_size] is faster one axis at a time than as its Kronecker square."""
    return _estimate_separable_ns(out_size, in_size) < _estimate_matmul_ns(out_size**2, in_size**2)


def _estimate_matmul_ns(out_size: int, in_size: int) -> float:
    return (out_size + in_size) * _READ_OR_WRITE_NS + out_size * in_size * _MULTIPLY_ADD_NS


def _estimate_separable_ns(out_size: int, in_size: int) -> float:
    return (in_size + out_size) * _estimate_matmul_ns(out_size, in_size)


def _estimate_transform_ns(out_size: int, in_size: int) -> float:
    return min(_estimate_separable_ns(out_size, in_size), _estimate_matmul_ns(out_size**2, in_size**2))


def _estimate_layer_ns(
    schedule: Schedule, tile_count: int, in_channels: int, out_channels: int, kind: ConvKind
) -> float:
    """Return the run time of a batch that has `tile_count` tiles in total."""
    transforms, is_prepacked = compute_transforms(schedule.tile_size, kind), schedule.is_prepacked
    (points_per_axis, in_size), out_size = transforms.input.shape, len(transforms.output)
    point_count = points_per_axis**2
    weight_count = point_count * in_channels * out_channels
    movement_ns = in_channels * (in_size**2 * _COPY_NS + _estimate_transform_ns(points_per_axis, in_size))
    movement_ns += out_channels * (_estimate_transform_ns(out_size, points_per_axis) + 2 * out_size**2 * _COPY_NS)
    movement_ns += point_count * (in_channels + out_channels) * _SPLIT_AND_CONCAT_NS * is_prepacked
    chunk_count = _PREPACKED_EFFECTIVE_CHUNK_COUNT if is_prepacked else schedule.chunk_count
    max_element_count = point_count * tile_count / chunk_count * max(in_channels, out_channels)
    movement_ns *= min(1 + max_element_count / _CACHE_ELEMENT_COUNT, _MAX_SLOWDOWN)
    operator_count = 2 * point_count if is_prepacked else (12 + point_count / 8) * chunk_count
    packing_ns = 0 if is_prepacked else weight_count * chunk_count * _WEIGHT_PACK_NS
    tile_ns = weight_count * _MULTIPLY_ADD_NS + movement_ns
    return tile_count * tile_ns + weight_count * _WEIGHT_FETCH_NS + packing_ns + operator_count * _OPERATOR_OVERHEAD_NS
