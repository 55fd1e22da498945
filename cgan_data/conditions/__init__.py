"""One class per type of condition, the generator's input other than z: a label, an image, a mask or a vector."""

from typing import Any

from cgan_data.conditions.base import Condition
from cgan_data.conditions.image import INPUT, ImageCondition
from cgan_data.conditions.label import LABEL, LabelCondition
from cgan_data.conditions.mask import MASK, MaskCondition
from cgan_data.conditions.spatial import SpatialCondition
from cgan_data.conditions.vector import MAX_COLUMNS, VECTOR, VectorCondition

__all__ = [
    "CONDITION_TYPES", "INPUT", "LABEL", "MASK", "MAX_COLUMNS", "NOUNS", "PRESETS", "VECTOR", "Condition",
    "ImageCondition", "LabelCondition", "MaskCondition", "SpatialCondition", "VectorCondition", "parse_condition",
]  # fmt: skip

CONDITION_TYPES: dict[str, type[Condition]] = {
    LABEL: LabelCondition,
    INPUT: ImageCondition,
    MASK: MaskCondition,
    VECTOR: VectorCondition,
}
NOUNS = {name: condition_type.noun for name, condition_type in CONDITION_TYPES.items()}
PRESETS = {name: condition_type.preset for name, condition_type in CONDITION_TYPES.items() if name != LABEL}


def parse_condition(values: dict[str, Any]) -> Condition:
    """Invert `Condition.to_dict`. Files store no condition for a label."""
    if values["name"] not in PRESETS:
        raise ValueError("its condition is of an unknown kind")
    arguments: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in values.items()}
    return CONDITION_TYPES[values["name"]](**arguments)
