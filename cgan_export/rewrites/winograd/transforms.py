"""The matrices of Winograd's F(m, r) (Lavin and Gray, 2016), derived by Toom-Cook interpolation.

For m + r - 1 inputs d and r taps g, the m outputs of their correlation are

    y = output @ ((weight @ g) * (input @ d))

After nearest 2x upsampling, a tile reads the inputs a, b, b, c, c, d. Folding that repetition into `input` lets the
tile read the low-resolution feature map. It also makes the row for the point -1 zero, which saves that multiplication.

A kernel of four taps with stride 2 equals two correlations of two taps. A transposed convolution interleaves their
outputs, and a strided convolution interleaves their inputs.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

# Each transform interpolates at a prefix of these points and at infinity. Pairs of opposite points give the zero row,
# and pairs of reciprocal points keep rounding errors small.
_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -4 / 3)


class ConvKind(Enum):
    SAME = auto()
    """3x3 with stride 1."""
    UPSAMPLED = auto()
    """Nearest 2x upsampling followed by 3x3 with stride 1."""
    TRANSPOSED = auto()
    """4x4 transposed with stride 2."""
    STRIDED = auto()
    """4x4 with stride 2."""

    @property
    def tile_sizes(self) -> range:
        """In pixels of the larger of the layer's input and output. They are even if the other has half the size."""
        return range(2, 9, 1 if self is ConvKind.SAME else 2)


@dataclass(frozen=True)
class Transforms:
    """The matrices for one axis. Their Kronecker squares apply to a 2D tile. Adjacent tiles overlap by two inputs."""

    input: np.ndarray
    """[points, input pixels]."""
    weight: np.ndarray
    """[points, taps]."""
    output: np.ndarray
    """[output pixels, points]."""


@cache
def compute_transforms(tile_size: int, kind: ConvKind) -> Transforms:
    half_size, taps = tile_size // 2, np.eye(4)
    if kind is ConvKind.SAME:
        parts = [_compute_toom_cook(tile_size, 3)]
    elif kind is ConvKind.UPSAMPLED:
        base = _compute_toom_cook(tile_size, 3)
        upsampling = np.eye(half_size + 2)[(np.arange(tile_size + 2) + 1) // 2]
        parts = [Transforms(base.input @ upsampling, base.weight, base.output)]
    elif kind is ConvKind.TRANSPOSED:
        base = _compute_toom_cook(half_size, 2)
        parts = [
            Transforms(
                base.input @ np.eye(half_size + 2)[phase : phase + half_size + 1],
                base.weight @ taps[[3 - phase, 1 - phase]],
                np.eye(tile_size)[:, phase::2] @ base.output,
            )
            for phase in (0, 1)
        ]
    else:
        base = _compute_toom_cook(half_size, 2)
        parts = [
            Transforms(
                base.input @ np.eye(tile_size + 2)[phase::2],
                base.weight @ taps[[phase, phase + 2]],
                np.eye(half_size) @ base.output,
            )
            for phase in (0, 1)
        ]
    input_matrix = np.vstack([part.input for part in parts])
    input_matrix[np.abs(input_matrix) < 1e-12] = 0
    is_used = input_matrix.any(axis=1)
    weight, output = np.vstack([part.weight for part in parts]), np.hstack([part.output for part in parts])
    return Transforms(input_matrix[is_used], weight[is_used], output[:, is_used])


def _compute_toom_cook(output_count: int, tap_count: int) -> Transforms:
    points = np.array(_POINTS[: output_count + tap_count - 2])
    other_points = [np.delete(points, index) for index in range(len(points))]
    input_matrix = np.array(
        [[*polynomial.polyfromroots(roots), 0] for roots in other_points] + [polynomial.polyfromroots(points)]
    )

    def build_vandermonde(term_count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at the points. At infinity it gives the leading coefficient."""
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    divisors = [np.prod(point - roots) for point, roots in zip(points, other_points, strict=True)]
    weight = build_vandermonde(tap_count) / np.array([*divisors, 1])[:, None]
    return Transforms(input_matrix, weight, build_vandermonde(output_count).T)
