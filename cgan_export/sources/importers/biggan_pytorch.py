"""Imports BigGAN-PyTorch's `G_ema.pth` or `G.pth`."""

from torch import nn

from cgan_export.sources.importers import assembly
from cgan_export.sources.importers.assembly import (
    AssumedSettings,
    ImportedGenerator,
    ImportOverrides,
    LayerNames,
    TensorPair,
)
from cgan_export.sources.importers.state_dict import StateDictReader

NAME = "BigGAN-PyTorch"
GENERATOR_PREFIXES, DISCRIMINATOR_PREFIXES = ("output_layer.",), ("embed.u0", "embed.sv0")
SUPPORTED_MODELS = "its BigGAN model with batch norm"

_FIRST_GAIN = "blocks.0.0.bn1.gain"
_LAST_NORM_EPS = 1e-5  # The project's eps option affects only the conditional norms.


def import_generator(reader: StateDictReader, overrides: ImportOverrides) -> ImportedGenerator:
    is_from_tf_hub = reader.has_name("linear.u0") and not any(
        map(reader.has_name, ("linear.sv0", "output_layer.2.sv0"))
    )
    assumed = overrides.apply_to(AssumedSettings(eps=1e-4 if is_from_tf_hub else 1e-5))
    embedding = reader.read_tensor("shared.weight", None, None) if reader.has_name("shared") else None
    class_count = reader.get_weight_shape(_FIRST_GAIN, 2)[0] if embedding is None else len(embedding)
    is_hierarchical = embedding is not None and reader.get_weight_shape(_FIRST_GAIN, 2)[1] != embedding.shape[1]

    def build_norm(name: str, channel_count: int) -> nn.Module:
        batch_norm = assembly.build_batch_norm(_read_statistics(reader, name, channel_count), assumed.eps)
        layers = f"{name}.gain", f"{name}.bias"
        if embedding is None:
            gain, bias = (reader.read_tensor(f"{layer}.weight", class_count, channel_count) for layer in layers)
            return assembly.build_table_norm(1 + gain, bias, batch_norm)
        in_features = embedding.shape[1] + is_hierarchical * reader.get_weight_shape("linear", 2)[1]
        gain, bias = (reader.read_weight(layer, channel_count, in_features) for layer in layers)
        if is_hierarchical:
            return assembly.build_projected_norm(gain, bias, batch_norm)
        return assembly.build_table_norm(1 + embedding @ gain.T, embedding @ bias.T, batch_norm)

    def build_last_norm(channel_count: int) -> nn.Module:
        affine = assembly.read_affine_parameters(reader, "output_layer.0", channel_count, gain_key="gain")
        statistics = _read_statistics(reader, "output_layer.0", channel_count)
        return assembly.build_batch_norm(statistics, _LAST_NORM_EPS, affine)

    stages = reader.list_numbered_layers("blocks.{}")
    names = LayerNames(
        stem="linear",
        blocks=[(f"{stage}.0", f"{stage}.1" if reader.has_name(f"{stage}.1") else None) for stage in stages],
        convs=("conv1", "conv2", "conv_sc"),
        norms=("bn1", "bn2"),
        attention=("theta", "phi", "g", "o", "gamma"),
        to_image="output_layer.2",
    )
    shared_embedding = embedding if is_hierarchical else None
    return assembly.build_resnet(reader, names, assumed, class_count, build_norm, build_last_norm, shared_embedding)


def _read_statistics(reader: StateDictReader, name: str, channel_count: int) -> TensorPair:
    """With the mybn option they are in the submodule `bn`, where standing statistics are sums over batches."""
    if reader.has_name(f"{name}.bn.running_mean"):
        raise reader.make_error(
            "it was trained with cross_replica, whose norm multiplies by its gain on several GPUs but adds it on one"
        )
    batch_count = 1.0
    if reader.has_name(f"{name}.bn"):
        name = f"{name}.bn"
        batch_count = max(float(reader.read_scalar(f"{name}.accumulation_counter")), 1.0)
    mean, variance = (reader.read_tensor(f"{name}.stored_{key}", channel_count) for key in ("mean", "var"))
    return mean / batch_count, variance / batch_count
