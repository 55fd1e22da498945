"""A class label."""

from dataclasses import dataclass

import numpy as np

from cgan_data.conditions.base import Condition

LABEL = "label"


@dataclass(frozen=True, kw_only=True)
class LabelCondition(Condition):
    """Files store the class names instead of this condition, so their `condition` is None or absent."""

    name: str = LABEL
    class_count: int = 0

    noun, preset, dtype, accepted_dtype_kinds, rank, suffix = "classes", "default", "int64", "iu", 0, ".cls"

    def find_invalid_values(self, array: np.ndarray) -> np.ndarray:
        return (array < 0) | (array >= self.class_count)

    def _describe_range(self, column: int) -> str:
        return f", but this model's labels run from 0 to {self.class_count - 1}"

    def encode(self, condition: np.ndarray) -> bytes:
        return b"%d" % int(condition)

    def make_dummy_inputs(self, count: int) -> np.ndarray:
        return np.arange(count) % self.class_count
