"""The training settings. Each field declares its type, its valid values and its meaning."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo

from cgan_base.errors import InputError, make_unknown_choice_error
from cgan_data.conditions import Condition
from cgan_data.images.transforms import Shape
from cgan_train.losses import LOSSES
from cgan_train.networks.architecture import Architecture, count_upsamplings
from cgan_train.networks.discriminators.backbones import BACKBONES
from cgan_train.networks.discriminators.conditioning import HEADS
from cgan_train.networks.discriminators.discriminator import DiscriminatorSpec
from cgan_train.networks.generators import GENERATORS
from cgan_train.networks.generators.conditioning import CONDITIONERS
from cgan_train.networks.generators.conditioning.base import NOISE_DISTRIBUTIONS
from cgan_train.networks.layers.initialize import INITIALIZERS
from cgan_train.regularizers.augment import AUGMENTATIONS, parse_policy

SPECTRAL_NORMS = {"none": (), "discriminator": ("discriminator",), "both": ("generator", "discriminator")}
"""The networks that each value of `spectral_norm` applies to."""


def _require_choice(choices: Collection[str]) -> BeforeValidator:
    def validate_choice(value: object, info: ValidationInfo) -> object:
        if value not in list(choices):
            raise make_unknown_choice_error(str(info.field_name), value, choices)
        return value

    return BeforeValidator(validate_choice)


def _validate_augmentation_policy(value: object) -> object:
    for name in parse_policy(str(value)):
        if name not in AUGMENTATIONS:
            raise make_unknown_choice_error("augmentation", name, AUGMENTATIONS)
    return value


def _parse_bool(value: object, info: ValidationInfo) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"Setting {info.field_name} must be true or false, not {value!r}.")
    return str(value).lower() == "true"


# A value is parsed from its text, so that `--set` and Python callers follow one rule: 8.0 and True are not integers.
_Int = Annotated[int, BeforeValidator(lambda value: int(str(value)))]
_Float = Annotated[float, BeforeValidator(lambda value: float(str(value)))]
_Bool = Annotated[bool, BeforeValidator(_parse_bool)]


class Config(BaseModel, frozen=True, extra="forbid"):
    """The field names are the keys of `--set`, of the preset files and of a checkpoint's `run["config"]`."""

    generator: Annotated[str, _require_choice(GENERATORS)] = Field(description="The generator's architecture.")
    discriminator: Annotated[str, _require_choice(BACKBONES)] = Field(description="The discriminator's backbone.")
    g_conditioning: Annotated[str, _require_choice(CONDITIONERS)] = Field(
        description="How the generator uses the condition. This also selects the condition type."
    )
    conditioning: Annotated[str, _require_choice(HEADS)] = Field(
        description="How the discriminator uses the condition."
    )
    loss: Annotated[str, _require_choice(LOSSES)] = Field(description="The adversarial loss.")
    z_dim: _Int = Field(ge=1, le=4096, description="The length of the latent vector z.")
    width: _Int = Field(ge=0, le=2048, description="Generator channels at full resolution; 0 uses the budget.")
    d_width: _Int = Field(ge=0, le=2048, description="Channels of the first discriminator stage; 0 is 2 * width.")
    growth: _Int = Field(ge=1, le=2, description="The channel multiplier for each halving of the resolution.")
    max_width: _Int = Field(ge=1, le=2048, description="The channel count at which `growth` stops.")
    batch_size: _Int = Field(ge=2, le=8192, description="Real images per discriminator update and process.")
    g_lr: _Float = Field(ge=0, le=1, description="The generator's learning rate.")
    d_lr: _Float = Field(ge=0, le=1, description="The discriminator's learning rate.")
    beta1: _Float = Field(ge=0, le=0.9999, description="Adam's first-moment decay.")
    beta2: _Float = Field(ge=0, le=0.9999, description="Adam's second-moment decay.")
    d_steps: _Int = Field(ge=1, le=100, description="Discriminator updates per step.")
    decay: _Float = Field(ge=0, le=1, description="The final fraction of the run in which learning rates fall to 0.")
    ema: _Float = Field(ge=0, le=1, description="The EMA's half-life, as a fraction of the completed steps.")
    steps_a_channel: _Int = Field(250, ge=1, le=100_000, description="Steps required per channel if `width` is 0.")
    reuse_fakes: _Bool = Field(True, description="Whether the generator's update reuses the last fake batch.")
    noise: Annotated[str, _require_choice(NOISE_DISTRIBUTIONS)] = Field(
        "normal", description="The distribution that the generator converts z to."
    )
    stem: _Int = Field(7, ge=2, le=32, description="The maximum side of the generator's first feature map.")
    batch_norm: _Bool = Field(True, description="Whether the generator has unconditional batch norm layers.")
    attention: _Int = Field(0, ge=0, le=128, description="The maximum side for self-attention; 0 disables it.")
    leak: _Float = Field(0.2, ge=0, le=1, description="The negative slope of the discriminator's LeakyReLU.")
    init: Annotated[str, _require_choice(INITIALIZERS)] = Field("default", description="The weight initialization.")
    class_weight: _Float = Field(1.0, ge=0, le=1000, description="The weight of the class losses.")
    spectral_norm: Annotated[str, _require_choice(SPECTRAL_NORMS)] = Field(
        "discriminator", description="The networks that have spectral normalization."
    )
    dropout: _Float = Field(0.0, ge=0, le=0.9, description="The dropout probability in the discriminator.")
    r1: _Float = Field(0.0, ge=0, le=10000, description="The weight of the R1 penalty.")
    lecam: _Float = Field(0.0, ge=0, le=1000, description="The weight of the LeCam regularizer.")
    coverage: _Float = Field(0.0, ge=0, le=1000, description="The weight of the coverage losses.")
    augment: Annotated[str, BeforeValidator(_validate_augmentation_policy)] = Field(
        "none", description="DiffAugment transforms, separated by commas."
    )
    balance: _Float = Field(0.0, ge=0, le=1, description="The exponent for oversampling rare classes.")
    precision: Annotated[str, _require_choice(("auto", "fastest", "fp32", "bf16"))] = Field(
        "auto", description="The dtype of the generator's and discriminator's passes."
    )
    compile: Annotated[str, _require_choice(("auto", "off", "default", "graph", "reduce-overhead"))] = Field(
        "auto", description="Whether a step uses torch.compile, a CUDA graph or both."
    )
    scales: _Int = Field(1, ge=1, le=4, description="The number of discriminators, each at half the resolution.")
    l1: _Float = Field(0.0, ge=0, le=10000, description="The weight of the pixel L1 loss.")
    feature_matching: _Float = Field(0.0, ge=0, le=10000, description="The weight of the feature matching loss.")
    features: Annotated[str, BeforeValidator(str)] = Field(
        "timm/resnet18.a1_in1k", description="The hub name or path of the frozen discriminator's network."
    )
    flip: _Bool = Field(False, description="Whether real images are mirrored horizontally at random.")
    swap: _Bool = Field(False, description="Whether side-by-side files have the input image on the right.")

    def compute_widths(self, base_width: int, level_count: int) -> tuple[int, ...]:
        """Return the channel counts at `level_count` resolutions, from the image's resolution downward."""
        max_width = max(self.max_width, base_width)
        return tuple(min(base_width * self.growth**level, max_width) for level in range(level_count))

    def build_architecture(self, shape: Shape, class_count: int, condition: Condition | None = None) -> Architecture:
        """Return the generator's architecture for images of `shape`."""
        return Architecture(
            body=self.generator,
            conditioning=self.g_conditioning,
            z_dim=self.z_dim,
            noise=self.noise,
            batch_norm=self.batch_norm,
            attention=self.attention,
            widths=self.compute_widths(self.width, count_upsamplings(shape, self.stem) + 1)[::-1],
            shape=shape,
            classes=class_count,
            condition=condition,
        )

    def make_discriminator_spec(self, architecture: Architecture) -> DiscriminatorSpec:
        return DiscriminatorSpec(
            backbone=self.discriminator,
            conditioning=self.conditioning,
            widths=self.compute_widths(self.d_width, len(architecture.widths)),
            negative_slope=self.leak,
            dropout=self.dropout,
            scale_count=self.scales,
            returns_all_features=bool(self.feature_matching),
        )


def parse_config(values: Mapping[str, Any]) -> Config:
    """Validate `values`, which may be strings. Raise InputError for the first unknown key or invalid value."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
    key = str(details["loc"][0])
    if key not in Config.model_fields:
        raise make_unknown_choice_error("setting", key, Config.model_fields)
    if isinstance(cause := details.get("ctx", {}).get("error"), InputError):
        raise cause
    field = Config.model_fields[key]
    bounds = {name: getattr(item, name) for item in field.metadata for name in ("ge", "le") if hasattr(item, name)}
    noun = "an integer" if field.annotation is int else "a number"
    raise InputError(f"Setting {key} must be {noun} from {bounds['ge']} to {bounds['le']}, not {values[key]!r}.")
