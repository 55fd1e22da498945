"""Imports mimicry's `netG_N_steps.pth`."""

from torch import nn

from cgan_export.sources.importers import assembly
from cgan_export.sources.importers.assembly import AssumedSettings, ImportedGenerator, ImportOverrides, LayerNames
from cgan_export.sources.importers.state_dict import StateDictReader

NAME = "mimicry"
GENERATOR_PREFIXES, DISCRIMINATOR_PREFIXES = ("block2.b1.", "block2.b2."), ("block1.c1.",)
SUPPORTED_MODELS = "its class-conditional generators, cGAN-PD and SAGAN"

_BLOCK_BEFORE_ATTENTION = {3: "block3", 5: "block4"}
"""By the number of blocks. The keys do not show the position of the attention layer."""


def import_generator(reader: StateDictReader, overrides: ImportOverrides) -> ImportedGenerator:
    assumed = overrides.apply_to(AssumedSettings(eps=1e-5, upsampling="bilinear"))
    blocks, class_count = reader.list_numbered_layers("block{}", 2), reader.get_weight_shape("block2.b1.embed", 2)[0]
    last_index = len(blocks) + 2
    block_before_attention = reader.has_name("attn_block") and _BLOCK_BEFORE_ATTENTION.get(len(blocks))

    def build_norm(name: str, channel_count: int) -> nn.Module:
        gain, bias = reader.read_tensor(f"{name}.embed.weight", class_count, 2 * channel_count).chunk(2, dim=1)
        statistics = assembly.read_running_statistics(reader, f"{name}.bn", channel_count)
        return assembly.build_table_norm(gain, bias, assembly.build_batch_norm(statistics, assumed.eps))

    def build_last_norm(channel_count: int) -> nn.Module:
        return assembly.read_affine_batch_norm(reader, f"b{last_index}", channel_count, assumed.eps)

    names = LayerNames(
        stem="l1",
        blocks=[(block, "attn_block" if block == block_before_attention else None) for block in blocks],
        convs=("c1", "c2", "c_sc"),
        norms=("b1", "b2"),
        attention=("theta", "phi", "g", "o", "gamma"),
        to_image=f"c{last_index}",
    )
    return assembly.build_resnet(reader, names, assumed, class_count, build_norm, build_last_norm)
