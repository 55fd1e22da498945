"""The metadata of a model file. docs/model-file.md defines the format."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cgan_base.errors import InputError
from cgan_data.conditions import Condition, LabelCondition, parse_condition
from cgan_data.images.transforms import Shape
from cgan_serve.model_file.noise import NoiseRange, generate_noise, generate_uniform_noise, validate_truncation

FORMAT_VERSION = 3
NOISE_VERSION = 1

NORMAL, SCALED = "normal", "scaled"
"""Distribution names. `SCALED` is BigGAN-deep's: the truncation times a normal that is restricted to [-2, 2]."""
_SCALED_TRUNCATION = 2.0
UNIFORM_INTERVALS = {"uniform": (-1.0, 1.0), "uniform01": (0.0, 1.0)}
"""The uniform distributions by name, as (low, high)."""


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """An input or output of the graph."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """Without the batch axis."""

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, kw_only=True)
class Noise:
    version: int = NOISE_VERSION
    distribution: str = NORMAL
    truncation: float | None = None
    """The default for requests without a truncation."""

    def __post_init__(self) -> None:
        is_known = self.truncation if self.distribution == SCALED else self.distribution in (NORMAL, *UNIFORM_INTERVALS)
        if self.version != NOISE_VERSION or not is_known:
            raise ValueError(f"its noise is of an unknown kind: {self!r:.200}")

    def resolve_truncation(self, requested: float | None) -> float | None:
        """Return the validated `requested` truncation, or the model's default if it is None."""
        truncation = validate_truncation(requested) or self.truncation
        if self.distribution == SCALED and truncation != self.truncation:
            raise InputError(
                f"This model's batch-norm statistics are those of truncation {self.truncation:g}. "
                f"For {truncation:g}, export it again with that truncation."
            )
        return truncation

    def generate_z(self, ranges: Sequence[NoiseRange], z_dim: int) -> np.ndarray:
        """Return the concatenated z of `ranges`, float32 [N, z_dim]."""
        if self.distribution == NORMAL:
            return generate_noise(ranges, z_dim)
        if self.distribution in UNIFORM_INTERVALS:
            return generate_uniform_noise(ranges, z_dim, *UNIFORM_INTERVALS[self.distribution])
        return np.float32(self.truncation) * generate_noise(
            [noise_range._replace(truncation=_SCALED_TRUNCATION) for noise_range in ranges], z_dim
        )


@dataclass(frozen=True, kw_only=True)
class Metadata:
    classes: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    output: TensorSpec
    layout: str
    """NHWC for uint8 output, NCHW for float32."""
    noise: Noise
    target: str
    precision: str
    working_bytes: int
    """The peak memory of one image's intermediate tensors."""
    weight_bytes: int
    """The size, after loading, of the weights that every batch reads."""
    fingerprint: str | None
    """The hash of the training split, if cgan trained the model."""
    condition: Condition | None = None
    """The second input, if it is not `label`. The model then has no classes."""
    split_rule: dict[str, Any] | None = field(default=None, hash=False)
    """How training chose the held-out images, as `SplitRule.to_dict` gives it. None is version 1 of the rule."""
    lineage: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """The runs that the model was fine-tuned from and their training images, as `Lineage.to_dict` gives them."""

    @cached_property
    def input_condition(self) -> Condition:
        """The second input of the graph, also when it is the label."""
        return self.condition or LabelCondition(class_count=len(self.classes))

    @cached_property
    def label_by_class(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @cached_property
    def z_dim(self) -> int:
        return next(spec.shape[0] for spec in self.inputs if spec.name == "z")

    @property
    def shape(self) -> Shape:
        size = dict(zip(self.layout[1:], self.output.shape, strict=True))
        return size["H"], size["W"], size["C"]

    @property
    def format_version(self) -> int:
        """The oldest format version that has every feature that this model uses."""
        if self.noise.distribution in UNIFORM_INTERVALS or self.split_rule or self.lineage:
            return 3
        return 1 if self.noise.distribution == NORMAL and not self.condition else 2

    def generate_z(self, ranges: Sequence[NoiseRange]) -> np.ndarray:
        return self.noise.generate_z(ranges, self.z_dim)

    def to_dict(self) -> dict[str, Any]:
        values = {"format_version": self.format_version} | asdict(replace(self, condition=None))
        for key in ("condition", "split_rule", "lineage"):
            if values[key] is None:
                del values[key]
        return values | ({"condition": self.condition.to_dict()} if self.condition else {})

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Metadata":
        def parse_spec(entry: dict[str, Any]) -> TensorSpec:
            return TensorSpec(name=entry["name"], dtype=entry["dtype"], shape=tuple(entry["shape"]))

        nested: dict[str, Any] = {
            "classes": tuple(values["classes"]),
            "inputs": tuple(map(parse_spec, values["inputs"])),
            "output": parse_spec(values["output"]),
            "noise": Noise(**values["noise"]),
            "condition": parse_condition(values["condition"]) if "condition" in values else None,
        }
        return cls(**{key: value for key, value in (values | nested).items() if key != "format_version"})
