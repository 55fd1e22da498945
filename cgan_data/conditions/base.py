"""The operations that every condition type has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Condition(ABC):
    """The fields are the stored form of all types. A condition without a `shape` only selects the type to load."""

    name: str = ""
    """The name of the model's input. Each subclass sets it."""
    shape: tuple[int, ...] = ()
    """The shape of one condition, without the batch axis."""
    swapped: bool = False
    """Whether side-by-side files have the input image on the right."""
    depth: int = 16
    """The number of bits in use in a 16-bit input file."""
    values: tuple[int, ...] = ()
    """The values that a mask may contain."""
    columns: tuple[str, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    """The names of a vector's columns, and each column's range in the training data."""

    noun: ClassVar[str]
    """The plural that messages use."""
    preset: ClassVar[str]
    dtype: ClassVar[str]
    accepted_dtype_kinds: ClassVar[str]
    """Values of `numpy.dtype.kind`."""
    rank: ClassVar[int]
    """The length of `shape`."""
    suffix: ClassVar[str]
    """The suffix of the files that `encode` gives."""
    image_directory_name: ClassVar[str] = "image"

    def to_dict(self) -> dict[str, Any]:
        changed = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return {"name": self.name} | changed

    @property
    def size(self) -> int:
        """The size of one condition in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def directory_names(self) -> tuple[str, str]:
        """The directories of the conditions and of the images in a paired dataset."""
        return self.name, self.image_directory_name

    @property
    def array_names(self) -> tuple[str, ...]:
        """The keys that an npz file may use for these conditions. Writers use the first."""
        return (f"{self.name}s",)

    def __str__(self) -> str:
        return f"{self.noun}, {self.dtype} [{', '.join(map(str, ('N', *self.shape)))}]"

    def validate(self, conditions: ArrayLike) -> np.ndarray:
        """Return `conditions` as a contiguous array of `dtype` [N, *shape], or raise `InputError`."""
        try:
            array = self._reshape(np.asarray(conditions))
        except (TypeError, ValueError):
            raise InputError(f"This model takes {self}, but these are not one array of equal shapes.") from None
        if array.shape[1:] != self.shape or array.dtype.kind not in self.accepted_dtype_kinds:
            raise self.make_shape_error(array)
        if (is_invalid := self.find_invalid_values(array)).any():
            index = np.unravel_index(is_invalid.argmax(), array.shape)
            raise InputError(f"{self.name} {index[0]} holds {array[index]:g}{self._describe_range(int(index[-1]))}.")
        return np.ascontiguousarray(array, self.dtype)

    def make_shape_error(self, array: np.ndarray) -> InputError:
        return InputError(f"This model takes {self}, not {array.dtype} {list(array.shape)}.")

    def _reshape(self, array: np.ndarray) -> np.ndarray:
        """Convert other accepted shapes to [N, *shape]."""
        return array

    def convert_arrays(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple[str, ...]]:
        """Convert a dataset's conditions to `dtype` and `rank`: one array per split, with the training split first.

        Return them, and notes on how their values were interpreted. Unlike `validate`, this needs no `shape`.
        """
        return list(map(self._convert_array, arrays)), ()

    def _convert_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def fit(self, conditions: np.ndarray, columns: tuple[str, ...]) -> "Condition":
        """Return this condition with the valid values that a dataset's `conditions` define, unless it has them."""
        return self

    def parse_column_names(self, names: ArrayLike, conditions: np.ndarray) -> tuple[str, ...]:
        """Validate `names` as the column names of `conditions`. A type without columns ignores them."""
        return ()

    def select_columns(self, conditions: np.ndarray, columns: tuple[str, ...]) -> np.ndarray:
        """Return the model's columns of `conditions`, whose own column names are `columns`, in the model's order."""
        return conditions

    def render(self, conditions: np.ndarray) -> np.ndarray | None:
        """Return `conditions` as uint8 images [N, H, W, C], or None if this type cannot be shown as an image."""
        return None

    @abstractmethod
    def find_invalid_values(self, array: np.ndarray) -> np.ndarray:
        """Return a boolean array that is true where the model does not accept the value of `array`."""

    @abstractmethod
    def _describe_range(self, column: int) -> str:
        """Return the end of the error message for an invalid value at index `column` of the last axis."""

    @abstractmethod
    def encode(self, condition: np.ndarray) -> bytes:
        """Return one condition as the content of a lossless file."""

    @abstractmethod
    def make_dummy_inputs(self, count: int) -> np.ndarray:
        """Return `count` deterministic conditions that cover the valid range, for verification and timing."""
