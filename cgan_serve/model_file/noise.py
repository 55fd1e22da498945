"""Noise as a function of (seed, index, truncation). docs/model-file.md defines it for other languages."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from cgan_base.errors import InputError

MAX_INDEX = 2**63 - 1

_WORDS_PER_BLOCK = 4
_PLACEHOLDER_SEED = np.random.SeedSequence(0)  # Philox requires a seed, but its state is then replaced.

# Acklam's rational approximation of the normal quantile: relative error below 1.2e-9. Highest power first.
_TAIL_PROBABILITY = 0.02425
_CENTRAL_NUMERATOR = (-39.69683028665376, 220.9460984245205, -275.9285104469687, 138.3577518672690,
                      -30.66479806614716, 2.506628277459239)  # fmt: skip
_CENTRAL_DENOMINATOR = (-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972,
                        -13.28068155288572, 1.0)  # fmt: skip
_TAIL_NUMERATOR = (-0.007784894002430293, -0.3223964580411365, -2.400758277161838, -2.549732539343734,
                   4.374664141464968, 2.938163982698783)  # fmt: skip
_TAIL_DENOMINATOR = (0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0)


def validate_truncation(truncation: float | None) -> float | None:
    if truncation is None:
        return None
    if not isinstance(truncation, Real) or isinstance(truncation, bool) or not truncation > 0:
        raise InputError(f"truncation must be a number above 0, not {truncation!r}.")
    return float(truncation)


class NoiseRange(NamedTuple):
    """The noise of the `size` consecutive indices from `start`."""

    seed: int
    start: int
    size: int
    truncation: float | None


def split_into_ranges(seed: int, indices: np.ndarray, truncation: float | None = None) -> list[NoiseRange]:
    boundaries = [0, *(np.flatnonzero(indices[1:] - indices[:-1] != 1) + 1).tolist(), len(indices)]
    return [NoiseRange(seed, int(indices[start]), stop - start, truncation) for start, stop in pairwise(boundaries)]


def generate_normal_noise(seed: int, indices: np.ndarray, z_dim: int, truncation: float | None = None) -> np.ndarray:
    """Return float32 [len(indices), z_dim]: standard normal, restricted to [-truncation, truncation]."""
    return generate_noise(split_into_ranges(seed, indices, truncation), z_dim)


def generate_noise(ranges: Sequence[NoiseRange], z_dim: int) -> np.ndarray:
    """Return the concatenated normal noise of `ranges`. Several seeds cost little more than one."""
    centered = _generate_centered_uniform(ranges, z_dim)
    if any(noise_range.truncation for noise_range in ranges):
        probability_masses = [math.erf((noise_range.truncation or math.inf) / math.sqrt(2)) for noise_range in ranges]
        centered *= np.repeat(probability_masses, [noise_range.size for noise_range in ranges])[:, None]
    return _compute_normal_quantile(centered).astype(np.float32)


def generate_uniform_noise(ranges: Sequence[NoiseRange], z_dim: int, low: float, high: float) -> np.ndarray:
    """Return float32 [N, z_dim], uniform on [low, high]. A truncation T < 1 keeps the central fraction T of it."""
    widths = [(high - low) * min(noise_range.truncation or 1.0, 1.0) for noise_range in ranges]
    z = _generate_centered_uniform(ranges, z_dim)
    z *= np.repeat(widths, [noise_range.size for noise_range in ranges])[:, None]
    z += (low + high) / 2
    return z.astype(np.float32)


def _generate_centered_uniform(ranges: Sequence[NoiseRange], z_dim: int) -> np.ndarray:
    """Return float64 [N, z_dim], uniform on the open interval (-0.5, 0.5)."""
    values = (_generate_random_words(ranges, z_dim) >> 12).view(np.int64) + (0.5 - 2.0**51)
    values *= 2.0**-52
    return values


def _generate_random_words(ranges: Sequence[NoiseRange], z_dim: int) -> np.ndarray:
    """Return uint64 [N, z_dim]. Each index has its own Philox counter values, so seeking takes constant time."""
    block_count = -(-z_dim // _WORDS_PER_BLOCK)
    philox, words = np.random.Philox(_PLACEHOLDER_SEED), []
    state: Any = philox.state
    for noise_range in ranges:
        high, low = divmod(noise_range.start * block_count, 2**64)
        philox.state = state | {"state": {"counter": (low, high, 0, 0), "key": (noise_range.seed, 0)}}
        words.append(philox.random_raw((noise_range.size, block_count * _WORDS_PER_BLOCK)))
    return (np.concatenate(words) if len(words) > 1 else words[0])[:, :z_dim]


def _compute_normal_quantile(centered: np.ndarray) -> np.ndarray:
    """Return the normal quantile of 0.5 + `centered`."""
    square = centered * centered
    z = _evaluate_polynomial(_CENTRAL_NUMERATOR, square)
    z *= centered
    z /= _evaluate_polynomial(_CENTRAL_DENOMINATOR, square)
    tail_indices = np.flatnonzero(np.abs(centered, out=square) > 0.5 - _TAIL_PROBABILITY)
    tail = centered.take(tail_indices)
    root = np.sqrt(-2 * np.log(0.5 - np.abs(tail)))
    tail_z = _evaluate_polynomial(_TAIL_NUMERATOR, root) / _evaluate_polynomial(_TAIL_DENOMINATOR, root)
    z.put(tail_indices, np.copysign(tail_z, tail))
    return z


def _evaluate_polynomial(coefficients: Sequence[float], x: np.ndarray) -> np.ndarray:
    """Like np.polyval, without its two temporary arrays per coefficient."""
    y = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        y += coefficient
        y *= x
    y += coefficients[-1]
    return y
