"""Tensors of the Open Inference Protocol, as JSON or through its binary extension."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter
from pydantic_core import to_json

from cgan_base.errors import InputError
from cgan_serve.http.routing.parsing import translate_validation_errors

DTYPES = {
    f"{kind}{bits}": np.dtype(f"<{code}{bits // 8}")
    for kind, code, sizes in (("INT", "i", (8, 16, 32, 64)), ("UINT", "u", (8, 16, 32, 64)), ("FP", "f", (16, 32, 64)))
    for bits in sizes
}
DATATYPES = {dtype.name: datatype for datatype, dtype in DTYPES.items()}

_INTEGER_LIST = TypeAdapter(Annotated[list[int], Field(fail_fast=True)])
_FLOAT_LIST = TypeAdapter(Annotated[list[float], Field(fail_fast=True)])
_CHUNK_LENGTH = 2**15  # Encoding holds the GIL, so other requests can run only between chunks.


class InputParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None


class Input(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"name": "label", "datatype": "INT64", "shape": [1], "data": [0]}]}
    )

    name: Literal["label", "input", "mask", "vector", "z", "seed"]
    shape: list[NonNegativeInt] = Field(max_length=4, fail_fast=True)
    datatype: Literal[*DTYPES]  # type: ignore[valid-type]
    parameters: InputParameters | None = None
    data: list[Any] | None = Field(None, description="Flat in row-major order, or nested.")


def read_inputs(inputs: Sequence[Input], binary: memoryview) -> dict[str, np.ndarray]:
    """Return the arrays by name. Inputs without `data` take their bytes from `binary`, in order."""
    arrays: dict[str, np.ndarray] = {}
    for tensor in inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.name in arrays:
            raise InputError(f"The input {tensor.name} occurs twice.")
        if (size is None) == (tensor.data is None):
            raise InputError(f"The input {tensor.name} needs either data or the parameter binary_data_size.")
        if not math.prod(tensor.shape):
            raise InputError(f"The input {tensor.name} is empty.")
        if size is None:
            flat = _decode_json_tensor(tensor)
        else:
            flat, binary = _decode_binary_tensor(tensor, binary, size), binary[size:]
        arrays[tensor.name] = flat.reshape(tensor.shape)
    if binary:
        raise InputError(f"The body has {len(binary):,} more bytes than the inputs' binary_data_size add up to.")
    return arrays


def _decode_binary_tensor(tensor: Input, binary: memoryview, size: int) -> np.ndarray:
    dtype = DTYPES[tensor.datatype]
    if size != (expected_size := math.prod(tensor.shape) * dtype.itemsize):
        raise InputError(
            f"{tensor.name}: {tensor.datatype} {tensor.shape} takes {expected_size:,} bytes, not {size:,}."
        )
    if size > len(binary):
        raise InputError(
            f"{tensor.name}: binary_data_size is {size:,}, but {len(binary):,} bytes are left. "
            "Check Inference-Header-Content-Length."
        )
    return np.frombuffer(binary[:size], dtype).copy()


def _decode_json_tensor(tensor: Input) -> np.ndarray:
    dtype, values = DTYPES[tensor.datatype], tensor.data or []
    for size in tensor.shape[1:]:
        if all(isinstance(row, list) and len(row) == size for row in values):
            values = list(chain.from_iterable(values))
    if len(values) != math.prod(tensor.shape):
        raise InputError(f"{tensor.name}: the data does not have the shape {tensor.shape}.")
    with translate_validation_errors(tensor.name, "data"):
        numbers = (_FLOAT_LIST if dtype.kind == "f" else _INTEGER_LIST).validate_python(values, strict=True)
    try:
        with np.errstate(over="ignore"):
            return np.array(numbers, dtype)
    except OverflowError:
        raise InputError(f"{tensor.name}: a value is out of range for {tensor.datatype}.") from None


def estimate_json_bytes(dtype: str, element_count: int) -> int:
    """Return an upper bound on the size of `encode_json_data` for `element_count` values."""
    return element_count * (len("255,") if dtype == "uint8" else len("-1.2345678901234567e-10,"))


def encode_json_data(array: np.ndarray) -> list[bytes]:
    """Return byte strings whose concatenation is the flattened `array` as JSON."""
    flat = array.ravel()
    chunks = [
        to_json(flat[start : start + _CHUNK_LENGTH].tolist(), inf_nan_mode="null")[1:-1]
        for start in range(0, len(flat), _CHUNK_LENGTH)
    ]
    return [b"[", chunks[0], *chain.from_iterable((b",", chunk) for chunk in chunks[1:]), b"]"]
