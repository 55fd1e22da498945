"""The inputs of a model that is conditioned on images, masks or vectors. Of M inputs, image i uses input i mod M."""

import hashlib
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import InputError
from cgan_base.log import logger
from cgan_data.conditions import Condition, parse_condition
from cgan_data.loading.inputs import read_inputs
from cgan_serve.model_file.metadata import Metadata

Inputs = str | PathLike[str] | ArrayLike


@dataclass(frozen=True, kw_only=True)
class InputsFingerprint:
    """Identifies the inputs in a `GenerationSpec`. The field names are manifest keys."""

    condition: Condition
    count: int
    sha256: str

    @classmethod
    def from_array(cls, condition: Condition, array: np.ndarray) -> "InputsFingerprint":
        return cls(condition=condition, count=len(array), sha256=hashlib.sha256(array.data).hexdigest())

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"condition": self.condition.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "InputsFingerprint":
        return cls(condition=parse_condition(values["condition"]), count=values["count"], sha256=values["sha256"])


def load_inputs(metadata: Metadata, inputs: Inputs | None, threads: int, progress: bool) -> np.ndarray | None:
    """Return the validated array for `inputs`, which is a path or an array. Return None for a model with classes."""
    condition = metadata.condition
    if condition is None:
        if inputs is not None:
            raise InputError("This model takes classes, so it does not accept inputs (--input).")
        return None
    if inputs is None:
        raise InputError(f"This model has no classes. It requires inputs (--input): {condition}.")
    if isinstance(inputs, str | PathLike):
        loaded_inputs = read_inputs(inputs, condition, threads)
        if loaded_inputs.note and progress:
            logger.info(loaded_inputs.note)
        return loaded_inputs.array
    if not len(array := condition.validate(inputs)):
        raise InputError("inputs is empty. Pass at least one input.")
    return array
