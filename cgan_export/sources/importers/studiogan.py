"""Imports PyTorch-StudioGAN's generator files, such as `model=G_ema-best-weights-step=N.pth`."""

from itertools import pairwise

from torch import nn

from cgan_base.errors import InputError
from cgan_export.sources.importers import assembly
from cgan_export.sources.importers.assembly import AssumedSettings, ImportedGenerator, ImportOverrides, LayerNames
from cgan_export.sources.importers.state_dict import StateDictReader

NAME = "StudioGAN"
GENERATOR_PREFIXES, DISCRIMINATOR_PREFIXES = ("linear0.", "conv2d5."), ("linear1.",)
SUPPORTED_MODELS = "its class-conditional resnet and big_resnet backbones"

_FIRST_NORM = "blocks.0.0.bn1"
_MIN_UNSPLIT_Z_DIM = 32  # Its ResNets have a z_dim of 128, and its BigGANs split z into chunks of about 20.


def import_generator(reader: StateDictReader, overrides: ImportOverrides) -> ImportedGenerator:
    assumed, stem_in_features = overrides.apply_to(AssumedSettings(eps=1e-4)), reader.get_weight_shape("linear0", 2)[1]
    embedding = reader.read_tensor("shared.weight", None, None) if reader.has_name("shared") else None
    # Earlier releases use embedding tables instead of linear layers on a one-hot label.
    has_tables = reader.has_name(f"{_FIRST_NORM}.embed0")
    if embedding is not None:
        class_count = len(embedding)
    elif has_tables:
        class_count = reader.get_weight_shape(f"{_FIRST_NORM}.embed0", 2)[0]
    else:
        class_count = reader.get_weight_shape(f"{_FIRST_NORM}.gain", 2)[1]
        _validate_one_hot_conditioning(reader, class_count, stem_in_features, overrides)

    def build_norm(name: str, channel_count: int) -> nn.Module:
        statistics = assembly.read_running_statistics(reader, f"{name}.bn", channel_count)
        batch_norm = assembly.build_batch_norm(statistics, assumed.eps)
        if has_tables:
            gain, bias = (reader.read_weight(f"{name}.embed{index}", class_count, channel_count) for index in (0, 1))
            return assembly.build_table_norm(1 + gain, bias, batch_norm)
        in_features = class_count if embedding is None else embedding.shape[1] + stem_in_features
        gain, bias = (reader.read_weight(f"{name}.{key}", channel_count, in_features) for key in ("gain", "bias"))
        if embedding is None:
            return assembly.build_table_norm(1 + gain.T, bias.T, batch_norm)
        return assembly.build_projected_norm(gain, bias, batch_norm)

    def build_last_norm(channel_count: int) -> nn.Module:
        return assembly.read_affine_batch_norm(reader, "bn4", channel_count, assumed.eps)

    # An attention layer has its own index among the blocks.
    layers = reader.list_numbered_layers("blocks.{}.0")
    attention_by_block = {
        block: layer
        for block, layer in pairwise(layers)
        if reader.has_name(f"{layer}.sigma") or reader.has_name(f"{layer}.conv1x1_g")
    }
    names = LayerNames(
        stem="linear0",
        blocks=[(name, attention_by_block.get(name)) for name in layers if name not in attention_by_block.values()],
        convs=("conv2d1", "conv2d2", "conv2d0"),
        norms=("bn1", "bn2"),
        attention=("conv1x1_theta", "conv1x1_phi", "conv1x1_g", "conv1x1_attn", "sigma"),
        to_image="conv2d5",
    )
    return assembly.build_resnet(reader, names, assumed, class_count, build_norm, build_last_norm, embedding)


def _validate_one_hot_conditioning(
    reader: StateDictReader, class_count: int, z_dim: int, overrides: ImportOverrides
) -> None:
    """A BigGAN that is unconditional, or lacks its embedding, has the same keys as a conditional ResNet."""
    is_ambiguous = class_count == z_dim or z_dim < min(class_count, _MIN_UNSPLIT_Z_DIM)
    if is_ambiguous and overrides.class_count != class_count:
        raise InputError(
            f"{reader.path} is either a StudioGAN ResNet with {class_count} classes and z_dim {z_dim}, or a BigGAN "
            "whose key shared.weight is missing, as in an unconditional model. "
            f"If it is a ResNet, add --classes {class_count}."
        )
