"""Decodes the sampling API's `inputs`: base64-encoded image files, or vectors."""

import binascii
from base64 import b64decode
from collections.abc import Sequence

import numpy as np

from cgan_base.errors import InputError, get_first_line
from cgan_data.conditions import Condition, VectorCondition
from cgan_data.images import decoding
from cgan_data.images.image_file import ImageFile
from cgan_data.loading import condition_images


def decode_inputs(condition: Condition, items: Sequence[str | list[float]]) -> np.ndarray:
    """Return [len(items), *condition.shape], or raise `InputError`."""
    is_vector = isinstance(condition, VectorCondition)
    if any(isinstance(item, str) == is_vector for item in items):
        expected = "lists of numbers" if is_vector else "image files in base64"
        raise InputError(f"This model takes {condition}. Send inputs as {expected}.")
    if is_vector:
        return condition.validate(items)
    return np.stack([_decode_image(condition, f"inputs.{index}", str(item)) for index, item in enumerate(items)])


def _decode_image(condition: Condition, name: str, text: str) -> np.ndarray:
    """The image must have the model's size: with resizing, a small request could cause any amount of work."""
    try:
        image_file = ImageFile(name, b64decode("".join(text.rpartition("base64,")[2].split()), validate=True))
    except (binascii.Error, ValueError):
        raise InputError(f"{name} is not base64.") from None
    try:
        height, width = size = decoding.read_stored_size(image_file)
        has_model_size = sorted(size) == sorted(condition.shape[:2])
        image = condition_images.read_condition_image(condition, image_file) if has_model_size else None
    except decoding.DECODE_ERRORS as error:
        raise InputError(f"Cannot read {name}: {get_first_line(error).split(' <_io')[0]}.") from None
    if image is None:
        raise InputError(f"{name} is {width}x{height}, but this model takes {condition.shape[1]}x{condition.shape[0]}.")
    return condition_images.validate_condition_image(image, condition)
