"""Builds cgan's layers from another project's state dict.

The layers are created on the meta device, so a parameter that is not loaded cannot keep a random initial value.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from cgan_base.errors import InputError, format_list, make_unknown_choice_error
from cgan_export.sources.importers.state_dict import StateDictReader
from cgan_serve.model_file.metadata import Noise
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.norm import NormConditioner
from cgan_train.networks.generators.conditioning.shared import SharedEmbeddingConditioner
from cgan_train.networks.generators.resnet import ResNet
from cgan_train.networks.layers.attention import SelfAttention
from cgan_train.networks.layers.blocks import ACTIVATIONS, UPSAMPLINGS, UpBlock
from cgan_train.networks.layers.conditional_norm import ConditionalBatchNorm, ProjectedBatchNorm
from cgan_train.networks.layers.stem_and_output import Stem, ToImage

LayerT = TypeVar("LayerT", bound=nn.Module)
TensorPair = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class AssumedSettings:
    """The settings that another project's checkpoint does not store."""

    eps: float
    activation: str = "relu"
    upsampling: str = "nearest"


@dataclass(frozen=True, kw_only=True)
class ImportOverrides:
    """The values that the user specified for an import. None selects the project's default."""

    eps: float | None = None
    activation: str | None = None
    upsampling: str | None = None
    truncation: float | None = None
    class_count: int | None = None

    def __post_init__(self) -> None:
        if self.eps is not None and not (isinstance(self.eps, int | float) and 0 < self.eps < 1):
            raise InputError(f"eps must be a number between 0 and 1, not {self.eps!r}.")
        for name, choices in (("activation", ACTIVATIONS), ("upsampling", UPSAMPLINGS)):
            if getattr(self, name) not in (None, *choices):
                raise make_unknown_choice_error(name, getattr(self, name), choices)

    def apply_to(self, defaults: AssumedSettings) -> AssumedSettings:
        return replace(defaults, **{key: value for key in vars(defaults) if (value := getattr(self, key)) is not None})


@dataclass(frozen=True, kw_only=True)
class ImportedGenerator:
    project: str
    generator: ResNet
    architecture: Architecture
    assumed: AssumedSettings
    attention_resolutions: list[int]
    conditioning_description: str
    noise: Noise = field(default_factory=Noise)

    @property
    def description(self) -> str:
        architecture, resolutions = self.architecture, self.attention_resolutions
        attention = f"attention at {format_list(resolutions)} px" if resolutions else "no attention"
        return (
            f"{self.project} generator: {architecture.shape[0]} px, {len(self.generator.blocks)} blocks, "
            f"widths {format_list(architecture.widths)}; {attention}; {architecture.classes:,} classes, "
            f"z_dim {architecture.z_dim}, {self.conditioning_description}"
        )


def assign_tensors(layer: LayerT, **tensors: Tensor) -> LayerT:
    layer.load_state_dict(tensors, assign=True)
    return layer


def load_layer(layer: LayerT, reader: StateDictReader, name: str) -> LayerT:
    """Load a convolution or linear layer from the stored layer `name`, which must have the same shapes."""
    expected = layer.state_dict()
    bias = {"bias": reader.read_tensor(f"{name}.bias", *expected["bias"].shape)} if "bias" in expected else {}
    return assign_tensors(layer, weight=reader.read_weight(name, *expected["weight"].shape), **bias)


def build_batch_norm(statistics: TensorPair, eps: float, affine: TensorPair | None = None) -> nn.BatchNorm2d:
    """`statistics` is (mean, variance), and `affine` is (weight, bias)."""
    (mean, variance), parameters = statistics, dict(zip(("weight", "bias"), affine or (), strict=False))
    layer = nn.BatchNorm2d(len(mean), eps, affine=bool(parameters))
    batch_count = torch.zeros((), dtype=torch.int64, device="cpu")
    return assign_tensors(layer, running_mean=mean, running_var=variance, num_batches_tracked=batch_count, **parameters)


def read_running_statistics(reader: StateDictReader, name: str, channel_count: int) -> TensorPair:
    mean, variance = (reader.read_tensor(f"{name}.running_{key}", channel_count) for key in ("mean", "var"))
    return mean, variance


def read_affine_parameters(
    reader: StateDictReader, name: str, channel_count: int, gain_key: str = "weight"
) -> TensorPair:
    return reader.read_tensor(f"{name}.{gain_key}", channel_count), reader.read_tensor(f"{name}.bias", channel_count)


def read_affine_batch_norm(reader: StateDictReader, name: str, channel_count: int, eps: float) -> nn.BatchNorm2d:
    """Read a layer that was saved from an `nn.BatchNorm2d` with `affine=True`."""
    statistics = read_running_statistics(reader, name, channel_count)
    return build_batch_norm(statistics, eps, read_affine_parameters(reader, name, channel_count))


def build_table_norm(gain: Tensor, bias: Tensor, batch_norm: nn.BatchNorm2d) -> nn.Module:
    """Build a conditional batch norm from the per-class tables `gain` and `bias` [classes, C]."""
    return _assign_conditional_norm(ConditionalBatchNorm(batch_norm.num_features, len(gain)), gain, bias, batch_norm)


def build_projected_norm(gain: Tensor, bias: Tensor, batch_norm: nn.BatchNorm2d) -> nn.Module:
    """Build a conditional batch norm from the linear weights [C, in_features] that compute gain - 1 and the bias."""
    return _assign_conditional_norm(ProjectedBatchNorm(*gain.shape), gain, bias, batch_norm)


def _assign_conditional_norm(
    layer: ConditionalBatchNorm | ProjectedBatchNorm, gain: Tensor, bias: Tensor, batch_norm: nn.BatchNorm2d
) -> nn.Module:
    layer.norm = batch_norm
    assign_tensors(layer.gain, weight=gain)
    assign_tensors(layer.bias, weight=bias)
    return layer


def read_attention(reader: StateDictReader, name: str, child_names: Sequence[str], channel_count: int) -> SelfAttention:
    """`child_names` are those of the query, key, value and output convolutions, and of the residual's scalar gain."""
    layer = SelfAttention(channel_count)
    for conv, child_name in zip((layer.query, layer.key, layer.value, layer.out), child_names, strict=False):
        load_layer(conv, reader, f"{name}.{child_name}")
    layer.gamma = nn.Parameter(reader.read_scalar(f"{name}.{child_names[4]}"))
    return layer


def make_architecture(
    widths: Sequence[int], resolution: int, image_channels: int, z_dim: int, class_count: int
) -> Architecture:
    return Architecture(
        body="resnet",
        conditioning="imported",
        z_dim=z_dim,
        noise="normal",
        widths=tuple(widths),
        batch_norm=True,
        attention=0,
        shape=(resolution, resolution, image_channels),
        classes=class_count,
    )


@dataclass(frozen=True, kw_only=True)
class LayerNames:
    """A project's names for the layers of an SNGAN, SAGAN or BigGAN generator."""

    stem: str
    blocks: Sequence[tuple[str, str | None]]
    """Each residual block, and the attention layer after it, if any."""
    convs: tuple[str, str, str]
    """A block's first convolution, second convolution and shortcut."""
    norms: tuple[str, str]
    attention: tuple[str, str, str, str, str]
    """The `child_names` of `read_attention`."""
    to_image: str


def build_resnet(
    reader: StateDictReader,
    names: LayerNames,
    assumed: AssumedSettings,
    class_count: int,
    build_norm: Callable[[str, int], nn.Module],
    build_last_norm: Callable[[int], nn.Module],
    embedding: Tensor | None = None,
) -> ImportedGenerator:
    """`build_norm(name, channel_count)` builds a conditional norm. With a shared `embedding`, z is hierarchical."""
    conv_shapes = [reader.get_weight_shape(f"{block}.{names.convs[0]}", 4) for block, _ in names.blocks]
    widths, block_count = [conv_shapes[0][1], *(shape[0] for shape in conv_shapes)], len(conv_shapes)
    stem_out_features, stem_in_features = reader.get_weight_shape(names.stem, 2)
    stem_resolution = max(math.isqrt(stem_out_features // widths[0]), 1)
    z_dim = stem_in_features * (1 if embedding is None else block_count + 1)
    image_channels = reader.get_weight_shape(names.to_image, 4)[0]
    architecture = make_architecture(widths, stem_resolution << block_count, image_channels, z_dim, class_count)
    conditioning: NormConditioner | SharedEmbeddingConditioner = NormConditioner(architecture, block_count)
    description = "per-class batch norm gains"
    if embedding is not None:
        conditioning = SharedEmbeddingConditioner(architecture, block_count, embedding.shape[1])
        assign_tensors(conditioning.embedding, weight=embedding)
        description = f"split {block_count + 1} x {stem_in_features}, shared embedding of size {embedding.shape[1]}"

    blocks, attention_layers = [], []
    for (name, attention_name), in_channels, out_channels in zip(names.blocks, widths, widths[1:], strict=False):
        block = UpBlock(in_channels, out_channels, nn.Identity, assumed.activation, assumed.upsampling)
        for conv, conv_name in zip((block.conv1, block.conv2, block.shortcut), names.convs, strict=True):
            load_layer(conv, reader, f"{name}.{conv_name}")
        block.norm1 = build_norm(f"{name}.{names.norms[0]}", in_channels)
        block.norm2 = build_norm(f"{name}.{names.norms[1]}", out_channels)
        blocks.append(block)
        attention_layers.append(
            read_attention(reader, attention_name, names.attention, out_channels) if attention_name else nn.Identity()
        )
    stem = load_layer(Stem(stem_in_features, widths[0], architecture), reader, names.stem)
    to_image, last_norm = load_layer(ToImage(architecture), reader, names.to_image), build_last_norm(widths[-1])
    return ImportedGenerator(
        project=reader.project,
        generator=ResNet(conditioning, stem, blocks, attention_layers, last_norm, to_image, assumed.activation),
        architecture=architecture,
        assumed=assumed,
        attention_resolutions=[stem_resolution << index for index, (_, name) in enumerate(names.blocks, 1) if name],
        conditioning_description=description,
    )
