"""A vector, float32 [D]."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError, format_list
from cgan_data.conditions.base import Condition

VECTOR = "vector"
MAX_COLUMNS = 16_384

_MARGIN_IN_SPANS = 3


@dataclass(frozen=True, kw_only=True)
class VectorCondition(Condition):
    name: str = VECTOR

    noun, preset, dtype, accepted_dtype_kinds, rank, suffix = "vectors", "vector", "float32", "biuf", 1, ".json"

    @property
    def array_names(self) -> tuple[str, ...]:
        return "vectors", "embeddings", "attributes"

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """A value more than three spans outside the training range is probably in other units."""
        spans = np.subtract(self.high, self.low)
        margins = _MARGIN_IN_SPANS * np.maximum(spans, np.median(spans))
        return self.low - margins, self.high + margins

    def find_invalid_values(self, array: np.ndarray) -> np.ndarray:
        return ~((array >= self.limits[0]) & (array <= self.limits[1]))

    def _describe_range(self, column: int) -> str:
        low, high = self.low[column], self.high[column]
        return f" for {self.columns[column]!r}, far out of its range in training, which was {low:g} to {high:g}"

    def _convert_array(self, array: np.ndarray) -> np.ndarray:
        vectors = array[:, None] if array.ndim == 1 else array
        if vectors.ndim != 2 or vectors.dtype.kind not in "biuf" or not 0 < vectors.shape[1] <= MAX_COLUMNS:
            raise InputError(
                f"Vectors must be [N, D] with up to {MAX_COLUMNS:,} numbers, not {vectors.dtype} {vectors.shape}."
            )
        with np.errstate(over="ignore"):
            vectors = vectors.astype(np.float32, copy=False)
        if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
            raise InputError(f"Vector {is_finite.argmin()} contains NaN or infinity.")
        return vectors

    def fit(self, conditions: np.ndarray, columns: tuple[str, ...]) -> "VectorCondition":
        if self.shape or not len(conditions):  # The held-out split may be empty.
            return self
        low, high = tuple(conditions.min(axis=0).tolist()), tuple(conditions.max(axis=0).tolist())
        if low == high:
            raise InputError("Every training image has the same vector, so there is nothing to learn from it.")
        return replace(self, shape=(len(low),), columns=columns or tuple(map(str, range(len(low)))), low=low, high=high)

    def parse_column_names(self, names: ArrayLike, conditions: np.ndarray) -> tuple[str, ...]:
        columns = tuple(np.ravel(names).astype(str).tolist())
        if columns and conditions.shape[1:] != (len({name.casefold() for name in columns}),):
            raise InputError(
                f"columns must have one distinct name per vector column, but it is {format_list(columns)}."
            )
        return columns

    def select_columns(self, conditions: np.ndarray, columns: tuple[str, ...]) -> np.ndarray:
        """Names match in any letter case. Without `columns`, the vectors must already have the model's shape."""
        if not columns:
            if conditions.shape[1:] != self.shape:
                raise self.make_shape_error(conditions)
            return conditions
        indices = {name.casefold(): index for index, name in enumerate(columns)}
        if missing_names := [name for name in self.columns if name.casefold() not in indices]:
            raise InputError(
                f"The model needs the numeric columns {format_list(map(repr, missing_names))}. "
                f"The data has: {format_list(columns)}."
            )
        return conditions[:, [indices[name.casefold()] for name in self.columns]]

    def encode(self, condition: np.ndarray) -> bytes:
        return json.dumps(condition.tolist()).encode()

    def make_dummy_inputs(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(self.low, self.high, (count, *self.shape)).astype(np.float32)
