"""Validates a model file's JSON metadata: the type of each value, and that the values agree with each other.

Every function raises ValueError with a message that names the key and its value.
"""

import math
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import MISSING, fields
from typing import Any

from cgan_data.conditions import CONDITION_TYPES, LABEL, MASK, VECTOR, Condition
from cgan_serve.model_file.metadata import Metadata, Noise, TensorSpec

_MAX_DIMENSION = 2**16
_MAX_TENSOR_BYTES = 2**31 - 1
_LAYOUTS = {"uint8": "NHWC", "float32": "NCHW"}
_CONDITION_RANKS = {name: condition_type.rank for name, condition_type in CONDITION_TYPES.items() if name != LABEL}


def parse_metadata(values: dict[str, Any]) -> Metadata:
    """Build `Metadata` from parsed JSON whose `format_version` is not newer than this release's."""
    version = values["format_version"]
    _require(_is_int(version, 1), "format_version", version, "a positive integer")
    _validate_keys("the top level", {key: values[key] for key in values if key != "format_version"}, Metadata)
    _validate_classes(values["classes"], has_condition="condition" in values)
    _validate_noise(values["noise"])
    _validate_output(values["output"], values["layout"])
    if "condition" in values:
        _validate_condition(values["condition"])
    _require(isinstance(values["inputs"], list), "inputs", values["inputs"], "a list")
    for index, tensor in enumerate(values["inputs"]):
        _validate_tensor(f"inputs[{index}]", tensor)
    for key in ("target", "precision"):
        _require(isinstance(values[key], str), key, values[key], "a string")
    for key, minimum in (("working_bytes", 1), ("weight_bytes", 0)):
        _require(_is_int(values[key], minimum), key, values[key], f"an integer of at least {minimum}")
    _require(isinstance(values["fingerprint"], str | None), "fingerprint", values["fingerprint"], "a string or null")
    for key in ("split_rule", "lineage"):  # `SplitRule` and `Lineage` validate their contents when used.
        _require(isinstance(values.get(key), dict | None), key, values.get(key), "an object")
    metadata = Metadata.from_dict(values)
    _validate_inputs(metadata)
    return metadata


def _require(is_valid: bool, key: str, value: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{key} must be {expected}, not {value!r:.120}")


def _is_int(value: Any, minimum: int, maximum: int = 2**63 - 1) -> bool:
    return type(value) is int and minimum <= value <= maximum


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_choice(value: Any, choices: Collection[str]) -> bool:
    return isinstance(value, str) and value in choices


def _validate_keys(key: str, value: Any, schema: type) -> None:
    """`value` must have the dataclass `schema`'s required fields, and no key that is not one of its fields."""
    _require(isinstance(value, dict), key, value, "an object")
    for field in fields(schema):
        if field.name not in value and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{key} lacks the key {field.name!r}")
    if unknown_keys := value.keys() - {field.name for field in fields(schema)}:
        raise ValueError(f"{key} has the unknown key {min(unknown_keys)!r:.120}")


def _validate_classes(classes: Any, has_condition: bool) -> None:
    is_string_list = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    _require(is_string_list, "classes", classes, "a list of strings")
    _require(bool(classes) != has_condition, "classes", classes, "empty if and only if there is a condition")
    if duplicates := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"classes contains {duplicates[0]!r:.120} more than once")


def _validate_noise(noise: Any) -> None:
    _validate_keys("noise", noise, Noise)
    _require(len(noise) == len(fields(Noise)), "noise", noise, "an object with version, distribution and truncation")
    truncation = noise["truncation"]
    is_valid = truncation is None or (_is_finite(truncation) and truncation > 0)
    _require(is_valid, "noise.truncation", truncation, "a positive number or null")


def _validate_shape(key: str, shape: Any) -> None:
    is_valid = isinstance(shape, list) and len(shape) <= 3 and all(_is_int(size, 1, _MAX_DIMENSION) for size in shape)
    _require(is_valid, key, shape, f"a list of at most 3 integers from 1 to {_MAX_DIMENSION:,}")
    _require(4 * math.prod(shape) <= _MAX_TENSOR_BYTES, key, shape, "smaller than 2 GiB as float32")


def _validate_tensor(key: str, tensor: Any) -> None:
    _validate_keys(key, tensor, TensorSpec)
    _validate_shape(f"{key}.shape", tensor["shape"])


def _validate_output(output: Any, layout: Any) -> None:
    _validate_tensor("output", output)
    dtype, shape = output["dtype"], output["shape"]
    _require(output["name"] == "image", "output.name", output["name"], "'image'")
    _require(_is_choice(dtype, _LAYOUTS), "output.dtype", dtype, "uint8 or float32")
    _require(layout == _LAYOUTS[dtype], "layout", layout, f"{_LAYOUTS[dtype]} for {dtype} output")
    is_image = len(shape) == 3 and shape[layout.index("C") - 1] in (1, 3)
    _require(is_image, "output.shape", shape, f"[{', '.join(layout[1:])}] with C = 1 or 3")


def _validate_condition(condition: Any) -> None:
    _validate_keys("condition", condition, Condition)
    name, shape = condition["name"], condition.get("shape")
    _require(_is_choice(name, _CONDITION_RANKS), "condition.name", name, "input, mask or vector")
    _validate_shape("condition.shape", shape)
    _require(len(shape) == _CONDITION_RANKS[name], "condition.shape", shape, f"of rank {_CONDITION_RANKS[name]}")
    _require(_is_int(depth := condition.get("depth", 16), 1, 16), "condition.depth", depth, "from 1 to 16")
    _require(isinstance(swapped := condition.get("swapped", False), bool), "condition.swapped", swapped, "a boolean")
    if name == MASK:
        values = condition.get("values")
        is_valid = isinstance(values, list) and bool(values) and all(_is_int(value, 0, 255) for value in values)
        _require(is_valid, "condition.values", values, "a non-empty list of integers from 0 to 255")
    if name == VECTOR:
        for key in ("columns", "low", "high"):
            items, is_text = condition.get(key), key == "columns"
            is_valid = isinstance(items, list) and len(items) == shape[0]
            is_valid = is_valid and all(isinstance(item, str) if is_text else _is_finite(item) for item in items)
            _require(is_valid, f"condition.{key}", items, f"a list of {shape[0]} {'strings' if is_text else 'numbers'}")
        is_ordered = all(low <= high for low, high in zip(condition["low"], condition["high"], strict=True))
        _require(is_ordered, "condition.low", condition["low"], "at most condition.high")


def _validate_inputs(metadata: Metadata) -> None:
    condition = metadata.input_condition
    second = (condition.name, condition.dtype, list(condition.shape))
    inputs = [(tensor.name, tensor.dtype, list(tensor.shape)) for tensor in metadata.inputs]
    is_valid = len(inputs) == 2 and inputs[0][:2] == ("z", "float32") and len(inputs[0][2]) == 1 and inputs[1] == second
    _require(is_valid, "inputs", inputs, f"('z', 'float32', [z_dim]) and {second}")
