"""Reads a preset's TOML file, applies the user's settings, and checks that the combination is supported."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cgan_base.errors import InputError, format_list, make_unknown_choice_error
from cgan_data.conditions import Condition, ImageCondition, LabelCondition, SpatialCondition
from cgan_data.images.transforms import Shape
from cgan_train.config.schema import Config, parse_config
from cgan_train.networks.discriminators.backbones import BACKBONES
from cgan_train.networks.discriminators.conditioning import HEADS
from cgan_train.networks.generators import GENERATORS
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.generators.conditioning.mixture import PRIOR_Z_DIM

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.toml"))}

_LARGE_IMAGE_SECTION = "above_32px"
_CODE_GENERATOR_SETTINGS: dict[str, tuple[object, ...]] = {
    "conditioning": ("none", "projection"),
    "loss": ("hinge", "cross_entropy"),
    "noise": ("normal",),
    "batch_norm": (True,),
    **dict.fromkeys(("r1", "attention", "coverage", "feature_matching"), (0,)),
    "scales": (1,),
}


def read_preset(preset: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the TOML table of `preset`, overridden at every image size by `settings`, whose values may be strings."""
    if preset not in PRESETS:
        raise make_unknown_choice_error("preset", preset, PRESETS)
    table = tomllib.loads(PRESETS[preset].read_text(encoding="utf-8"))
    if "extends" in table:
        table = _merge_tables(read_preset(table.pop("extends"), {}), table)
    config = parse_config(_get_base_settings(table) | dict(settings))
    _validate_compatibility(config)
    overrides = config.model_dump(include=set(settings))
    return _merge_tables(table, overrides | {_LARGE_IMAGE_SECTION: overrides})


def resolve_config(table: Mapping[str, Any], shape: Shape) -> Config:
    """Return the settings of `table` for images of `shape`, with its `above_32px` section if that applies."""
    return parse_config(_get_base_settings(table) | (table[_LARGE_IMAGE_SECTION] if is_large_image(shape) else {}))


def is_large_image(shape: Shape) -> bool:
    return max(shape[:2]) > 32


def get_requested_condition(table: Mapping[str, Any]) -> Condition | None:
    """Return the condition type that the dataset must provide, or None for class labels."""
    condition_type: Any = CONDITIONERS[table["g_conditioning"]].condition_type
    return None if condition_type is LabelCondition else condition_type(swapped=table.get("swap", False))


def _get_base_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != _LARGE_IMAGE_SECTION}


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    section = base.get(_LARGE_IMAGE_SECTION, {}) | overrides.get(_LARGE_IMAGE_SECTION, {})
    return base | overrides | {_LARGE_IMAGE_SECTION: section}


def _validate_compatibility(config: Config) -> None:
    """Raise InputError if one component of `config` cannot use the output of another."""
    conditioner, head = CONDITIONERS[config.g_conditioning], HEADS[config.conditioning]
    backbone = BACKBONES[config.discriminator]((32, 32, 3), (8, 8), config.leak)
    condition_type, noun = conditioner.condition_type, conditioner.condition_type.noun
    is_spatial = issubclass(condition_type, SpatialCondition)
    has_local_features = backbone.scores_patches or config.scales > 1 or config.feature_matching > 0
    local_settings = "discriminator=patch, scales > 1 or feature_matching > 0"
    takes_code = getattr(GENERATORS[config.generator], "takes_code", False)
    unsupported_settings = [
        f"{key}={getattr(config, key)}"
        for key, supported_values in _CODE_GENERATOR_SETTINGS.items()
        if getattr(config, key) not in supported_values
    ]
    conflicts = {
        f"generator={config.generator} cannot be combined with g_conditioning={config.g_conditioning}": (
            conditioner.outputs_feature_map != getattr(GENERATORS[config.generator], "takes_feature_map", False)
        ),
        "generator=photo, g_conditioning=mixture and discriminator=frozen require each other": (
            len({takes_code, conditioner.outputs_code, bool(backbone.feature_branches)}) > 1
        ),
        f"g_conditioning=mixture needs a z_dim above {PRIOR_Z_DIM}": takes_code and config.z_dim <= PRIOR_Z_DIM,
        f"generator=photo does not support {format_list(unsupported_settings)}": takes_code and unsupported_settings,
        f"flip=true would misalign the images with their {noun}": config.flip and condition_type is not LabelCondition,
        f"conditioning={config.conditioning} cannot use {noun}": not issubclass(condition_type, head.condition_types),
        f"discriminator={config.discriminator} cannot use {noun}": is_spatial and backbone.stages[0].size is None,
        f"conditioning={config.conditioning} cannot be combined with {local_settings}": (
            head.has_class_loss and has_local_features
        ),
        f"coverage must be 0 with conditions other than class labels, and with {local_settings}": (
            config.coverage > 0 and (has_local_features or condition_type is not LabelCondition)
        ),
        f"augment=translation would misalign the images with their {noun}": (
            is_spatial and "translation" in config.augment
        ),
        "swap=true applies only to side-by-side input images": config.swap and condition_type is not ImageCondition,
    }
    for message, is_conflict in conflicts.items():
        if is_conflict:
            raise InputError(f"Incompatible settings: {message}.")
