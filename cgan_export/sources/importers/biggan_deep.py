"""Imports pytorch-pretrained-BigGAN's `pytorch_model.bin` (BigGAN-deep), with the `config.json` in its directory."""

import math
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import nn

from cgan_base.errors import InputError
from cgan_export.sources.importers import assembly
from cgan_export.sources.importers.assembly import AssumedSettings, ImportedGenerator, ImportOverrides, TensorPair
from cgan_export.sources.importers.state_dict import StateDictReader
from cgan_serve.model_file.metadata import SCALED, Noise
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.joint import JointConditioner
from cgan_train.networks.generators.resnet import ResNet
from cgan_train.networks.layers.blocks import Bottleneck
from cgan_train.networks.layers.stem_and_output import Stem, ToImage

NAME = "pytorch-pretrained-BigGAN"
GENERATOR_PREFIXES, DISCRIMINATOR_PREFIXES = ("generator.gen_z.",), ()
SUPPORTED_MODELS = "its BigGAN-deep, as described by the config.json in the same directory"

_STEM_RESOLUTION, _IMAGE_CHANNELS = 4, 3
_ATTENTION_NAMES = ("snconv1x1_theta", "snconv1x1_phi", "snconv1x1_g", "snconv1x1_o_conv", "gamma")


class _Config(BaseModel):
    """The entries of config.json that the tensor shapes do not determine, or that are checked against them."""

    layers: Annotated[list[tuple[bool, PositiveInt, PositiveInt]], Field(min_length=1)]
    """Whether each block upsamples, and its input and output channels in multiples of `channel_width`."""
    channel_width: PositiveInt
    attention_layer_position: int
    eps: float = Field(gt=0)
    n_stats: int = Field(ge=2)


def import_generator(reader: StateDictReader, overrides: ImportOverrides) -> ImportedGenerator:
    config, truncation = _read_config(reader), overrides.truncation
    if truncation is None or truncation > 1:
        raise InputError(
            f"{reader.path} is a BigGAN-deep, whose batch norm statistics depend on the truncation. "
            "Specify a truncation above 0 and up to 1, such as --truncation 0.4."
        )
    assumed = overrides.apply_to(AssumedSettings(eps=config.eps))
    embedding = reader.read_tensor("embeddings.weight", None, None).T
    (class_count, z_dim), unit = embedding.shape, config.channel_width
    layers = [(upsamples, unit * in_units, unit * out_units) for upsamples, in_units, out_units in config.layers]
    widths = [layers[0][1], *(out_channels for upsamples, _, out_channels in layers if upsamples)]
    widths[-1] = layers[-1][2]
    image_resolution = _STEM_RESOLUTION << len(widths) - 1
    architecture = assembly.make_architecture(widths, image_resolution, _IMAGE_CHANNELS, z_dim, class_count)
    conditioning = JointConditioner(architecture, len(layers))
    assembly.assign_tensors(conditioning.embedding, weight=embedding.contiguous())

    def build_batch_norm(name: str, channel_count: int, affine: TensorPair | None = None) -> nn.BatchNorm2d:
        statistics = _read_statistics(reader, name, channel_count, config, truncation)
        return assembly.build_batch_norm(statistics, assumed.eps, affine)

    def build_norm(name: str, channel_count: int) -> nn.Module:
        gain, bias = (reader.read_weight(f"{name}.{key}", channel_count, 2 * z_dim) for key in ("scale", "offset"))
        return assembly.build_projected_norm(gain, bias, build_batch_norm(name, channel_count))

    # The attention layer precedes a block, and has its own index among the stored layers.
    names = (f"generator.layers.{index}" for index in range(len(layers) + 1))
    blocks, attention_resolutions, resolution, width = [], [], _STEM_RESOLUTION, widths[0]
    attention_layers: list[nn.Module] = [nn.Identity() for _ in range(len(layers) + 1)]
    for index, (upsamples, in_channels, out_channels) in enumerate(layers):
        if in_channels != width or out_channels not in (width, width // 2):
            raise reader.make_error(f"the widths of layer {index} in its config.json do not match the previous layer")
        if index == config.attention_layer_position:
            attention_layers[index] = assembly.read_attention(reader, next(names), _ATTENTION_NAMES, width)
            attention_resolutions.append(resolution)
        name, upsampling = next(names), assumed.upsampling if upsamples else None
        block = Bottleneck(width, out_channels, nn.Identity, assumed.activation, upsampling)
        for conv_index, conv in enumerate(block.convs):
            assembly.load_layer(conv, reader, f"{name}.conv_{conv_index}")
            block.norms[conv_index] = build_norm(f"{name}.bn_{conv_index}", conv.get_parameter("weight").shape[1])
        blocks.append(block)
        resolution, width = resolution << upsamples, out_channels

    last_norm = build_batch_norm("generator.bn", width, assembly.read_affine_parameters(reader, "generator.bn", width))
    stem = nn.Sequential(_read_stem(reader, architecture), attention_layers[0])
    to_image = _read_to_image(reader, architecture)
    return ImportedGenerator(
        project=NAME,
        generator=ResNet(conditioning, stem, blocks, attention_layers[1:], last_norm, to_image, assumed.activation),
        architecture=architecture,
        assumed=assumed,
        attention_resolutions=attention_resolutions,
        conditioning_description=f"z and the class embedding as input to every batch norm; truncation {truncation:g}",
        noise=Noise(distribution=SCALED, truncation=truncation),
    )


def _read_config(reader: StateDictReader) -> _Config:
    """The published files are named NAME-pytorch_model.bin and NAME-config.json."""
    prefix, separator, _ = reader.path.name.partition("pytorch_model")
    path = reader.path.with_name(f"{prefix if separator else ''}config.json")
    try:
        return _Config.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except FileNotFoundError:
        raise InputError(f"{reader.path} is a BigGAN-deep, which needs {path.name} in the same directory.") from None
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "the file"
        raise InputError(f"{path} is not a valid BigGAN-deep config. In {location}: {details['msg']}.") from None


def _read_statistics(
    reader: StateDictReader, name: str, channel_count: int, config: _Config, truncation: float
) -> TensorPair:
    """Interpolate (mean, variance) from tables with one row for each of `n_stats` truncations from 0 to 1.

    pytorch-pretrained-BigGAN gives the nearer of two rows the smaller weight, and floating-point rounding decides which
    two rows it uses. Both behaviors are reproduced, so that the images equal that project's.
    """
    fraction, integer_part = math.modf(truncation / (1.0 / (config.n_stats - 1)))
    index, weight = int(integer_part), fraction or 1.0
    next_index = min(index + 1, config.n_stats - 1)
    tables = (reader.read_tensor(f"{name}.running_{key}", config.n_stats, channel_count) for key in ("means", "vars"))
    mean, variance = (table[index] * weight + table[next_index] * (1 - weight) for table in tables)
    return mean, variance


def _read_stem(reader: StateDictReader, architecture: Architecture) -> Stem:
    """Reorder the stored layer's outputs from (H, W, C) to (C, H, W)."""
    stem = Stem(2 * architecture.z_dim, architecture.widths[0], architecture)
    stored = assembly.load_layer(stem, reader, "generator.gen_z").state_dict()
    reordered = {
        key: tensor.unflatten(0, (_STEM_RESOLUTION**2, -1)).transpose(0, 1).flatten(0, 1)
        for key, tensor in stored.items()
    }
    return assembly.assign_tensors(stem, **reordered)


def _read_to_image(reader: StateDictReader, architecture: Architecture) -> ToImage:
    """The image is the first three channels of a wider convolution, whose spectral norm covers all its channels."""
    width = architecture.widths[-1]
    stored = assembly.load_layer(nn.Conv2d(width, width, 3), reader, "generator.conv_to_rgb").state_dict()
    if width < _IMAGE_CHANNELS:
        raise reader.make_error(f"its last convolution has fewer than {_IMAGE_CHANNELS} channels")
    tensors = {key: tensor[:_IMAGE_CHANNELS].clone() for key, tensor in stored.items()}
    return assembly.assign_tensors(ToImage(architecture), **tensors)
