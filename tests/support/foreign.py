"""Reference implementations of SAGAN, BigGAN and BigGAN-deep, and converters to each project's checkpoint format.

They share no code with cgan. Tests use few channels, and the speed benchmark uses the full widths.
"""

import json
import re
from itertools import pairwise

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional


class Norm(nn.Module):
    """Conditional batch norm. The gain is 1 plus an embedding of the label, or 1 plus a linear map of a vector."""

    def __init__(self, channel_count, in_channels, has_tables, eps):
        super().__init__()
        self.bn = nn.BatchNorm2d(channel_count, eps, momentum=None, affine=False)
        self.gain, self.bias = (
            nn.Embedding(in_channels, channel_count)
            if has_tables
            else nn.Linear(in_channels, channel_count, bias=False)
            for _ in range(2)
        )
        for layer in (self.gain, self.bias):
            nn.init.normal_(layer.weight, 0, 0.3 if has_tables else 0.3 / in_channels**0.5)

    def forward(self, x, y):
        return self.bn(x) * (1 + self.gain(y))[:, :, None, None] + self.bias(y)[:, :, None, None]


class Attention(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channel_count, channel_count // n, 1, bias=False) for n in (8, 8, 2))
        self.o, self.gamma = (
            nn.Conv2d(channel_count // 2, channel_count, 1, bias=False),
            nn.Parameter(torch.tensor(0.7)),
        )

    def forward(self, x):
        phi, g = (functional.max_pool2d(layer(x), 2).flatten(2) for layer in (self.phi, self.g))
        weights = torch.bmm(self.theta(x).flatten(2).transpose(1, 2), phi).softmax(-1)
        return x + self.gamma * self.o(torch.bmm(g, weights.transpose(1, 2)).unflatten(2, x.shape[2:]))


class Block(nn.Module):
    def __init__(self, in_channels, out_channels, norm, activation, upsampling):
        super().__init__()
        self.bn1, self.bn2, self.activation = norm(in_channels), norm(out_channels), activation
        self.conv1, self.conv2 = (
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
        )
        self.conv_sc, self.up = nn.Conv2d(in_channels, out_channels, 1), nn.Upsample(scale_factor=2, mode=upsampling)

    def forward(self, x, y):
        h = self.conv1(self.up(self.activation(self.bn1(x, y))))
        return self.conv2(self.activation(self.bn2(h, y))) + self.conv_sc(self.up(x))


class BigGan(nn.Module):
    """`shared` is the embedding's size, or 0 for class tables. `attention` lists the blocks that it follows."""

    def __init__(
        self, widths, z_dim, classes, *, shared=0, hierarchical=False, attention=(), bottom=4, eps=1e-5,
        last_eps=None, activation=functional.relu, upsampling="nearest",
    ):  # fmt: skip
        super().__init__()
        self.z_dim, self.classes, self.activation = z_dim, classes, activation
        self.z_chunk_size, self.stem_shape = z_dim // len(widths) * hierarchical, (widths[0], bottom, bottom)
        self.shared = nn.Embedding(classes, shared) if shared else nn.Identity()
        self.linear = nn.Linear(self.z_chunk_size or z_dim, widths[0] * bottom**2)

        def norm(channel_count):
            return Norm(channel_count, shared + self.z_chunk_size if shared else classes, not shared, eps)

        self.blocks = nn.ModuleList(Block(*pair, norm, activation, upsampling) for pair in pairwise(widths))
        self.attention = nn.ModuleDict({str(block): Attention(widths[block + 1]) for block in attention})
        self.last = nn.BatchNorm2d(widths[-1], last_eps or eps, momentum=None)
        self.head = nn.Conv2d(widths[-1], 3, 3, padding=1)
        nn.init.normal_(self.last.weight, 1, 0.2)

    def forward(self, z, label):
        y, z_chunks = self.shared(label), z.split(self.z_chunk_size, dim=1) if self.z_chunk_size else [z]
        x = self.linear(z_chunks[0]).unflatten(1, self.stem_shape)
        for index, block in enumerate(self.blocks):
            x = block(x, torch.cat([y, z_chunks[index + 1]], dim=1) if self.z_chunk_size else y)
            x = self.attention[str(index)](x) if str(index) in self.attention else x
        return self.head(self.activation(self.last(x))).tanh()


class DeepBlock(nn.Module):
    def __init__(self, upsamples, in_channels, out_channels, condition_size):
        super().__init__()
        widths, self.out_channels = [in_channels, *[in_channels // 4] * 3, out_channels], out_channels
        self.bn = nn.ModuleList(Norm(width, condition_size, False, 1e-4) for width in widths[:-1])
        sizes = zip(pairwise(widths), (1, 3, 3, 1), strict=True)
        self.conv = nn.ModuleList(nn.Conv2d(*pair, size, padding=size // 2) for pair, size in sizes)
        self.up = nn.Upsample(scale_factor=2) if upsamples else nn.Identity()

    def forward(self, x, y):
        h = x
        for index in range(4):
            h = self.bn[index](h, y).relu()
            h = self.conv[index](self.up(h) if index == 1 else h)
        return h + self.up(x[:, : self.out_channels])


class BigGanDeep(nn.Module):
    """`layers` are (upsamples, in, out), in multiples of `unit` channels. Attention precedes block `attention`."""

    def __init__(self, layers, unit, z_dim, classes, attention):
        super().__init__()
        self.z_dim, self.classes, self.stem_channels = z_dim, classes, unit * layers[0][1]
        self.config = {"layers": layers, "channel_width": unit, "attention_layer_position": attention}
        self.shared, self.linear = nn.Embedding(classes, z_dim), nn.Linear(2 * z_dim, 16 * self.stem_channels)
        self.blocks = nn.ModuleList(DeepBlock(up, unit * a, unit * b, 2 * z_dim) for up, a, b in layers)
        self.attention = nn.ModuleDict(
            {str(attention): Attention(unit * layers[attention][1])} if attention >= 0 else {}
        )
        self.last, self.head = nn.BatchNorm2d(unit, 1e-4, momentum=None), nn.Conv2d(unit, 3, 3, padding=1)

    def forward(self, z, label):
        y = torch.cat([z, self.shared(label)], dim=1)
        x = self.linear(y).unflatten(1, (4, 4, self.stem_channels)).permute(0, 3, 1, 2)
        for index, block in enumerate(self.blocks):
            x = block(self.attention[str(index)](x) if str(index) in self.attention else x, y)
        return self.head(self.last(x).relu()).tanh()


def _rename_keys(network, *rules):
    """Return the state dict, with the (pattern, replacement) `rules` applied to its keys."""
    state = {}
    for key, tensor in network.state_dict().items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor.clone()
    return state


def _add_spectral_norm(state, excluded_pattern, power_iteration=False):
    """Multiply each weight by 3, and add vectors for which the project's estimate of its spectral norm is 3.

    With `power_iteration` the vectors do not determine the estimate, so call `scale_to_unit_spectral_estimate` first.
    """
    result = {}
    for key, tensor in state.items():
        layer, matrix = key.removesuffix(".weight"), tensor.flatten(1) if tensor.ndim > 1 else None
        if matrix is None or layer == key or re.search(excluded_pattern, key):
            result[key] = tensor
        elif power_iteration:
            result |= {key: 3 * tensor, f"{layer}.u0": torch.ones(1, len(matrix)), f"{layer}.sv0": torch.ones(1)}
        else:
            product = matrix @ (v := torch.randn(matrix.shape[1]))
            result |= {f"{key}_orig": 3 * tensor, f"{key}_u": product / product.dot(product), f"{key}_v": v}
    return result


@torch.no_grad()
def scale_to_unit_spectral_estimate(network):
    """Scale each weight so that one power iteration from a vector of ones estimates its spectral norm as 1."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            matrix = layer.weight.flatten(1)
            layer.weight /= (matrix @ functional.normalize(matrix.sum(0), dim=0)).norm()
    return network


def convert_to_studiogan(network, spectral=True, tables=False):
    """With `tables`, the per-class gains are embedding tables, as in the project's earlier releases."""

    def renumber_layer(match):
        block, is_attention = int(match[2]), match[1] == "attention"
        return f"blocks.{block + sum(int(other) < block for other in network.attention) + is_attention}.0."

    state = _rename_keys(
        network, (r"^(blocks|attention)\.(\d+)\.", renumber_layer), (r"\.conv(\d)", r".conv2d\1"),
        ("conv_sc", "conv2d0"), (r"\.(theta|phi|g)\.", r".conv1x1_\1."), (r"\.o\.", ".conv1x1_attn."),
        ("gamma", "sigma"), ("^linear", "linear0"), ("^last", "bn4"), ("^head", "conv2d5"),
        *([(r"\.gain\.", ".embed0."), (r"\.bias\.", ".embed1.")] if tables else []),
    )  # fmt: skip
    is_one_hot = "shared.weight" not in state
    for key, tensor in state.items():
        state[key] = tensor.T.contiguous() if is_one_hot and re.search(r"(gain|bias)\.w", key) else tensor
    state |= {key: tensor[None] for key, tensor in state.items() if key.endswith("sigma")}
    return {"state_dict": _add_spectral_norm(state, "shared") if spectral else state}


def convert_to_biggan_pytorch(network, spectral=False, mybn=False):
    """With `mybn`, the statistics are stored as sums over four batches."""
    key_prefix = ".bn.stored_" if mybn else ".stored_"
    state = _rename_keys(
        network, (r"^blocks\.(\d+)", r"blocks.\1.0"), (r"^attention\.(\d+)", r"blocks.\1.1"),
        ("last.weight", "last.gain"), ("^last", "output_layer.0"), ("^head", "output_layer.2"),
        (r"(\.bn)?\.running_", key_prefix),
    )  # fmt: skip
    state = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    for key in [key for key in state if ".bn.stored_" in key]:
        state |= {key: 4 * state[key], key.split("stored_")[0] + "accumulation_counter": torch.tensor([4.0])}
    excluded_pattern = "shared" if "shared.weight" in state else r"(gain|bias)\.weight"
    return _add_spectral_norm(state, excluded_pattern, power_iteration=True) if spectral else state


def convert_to_mimicry(network, spectral=False):
    last = len(network.blocks) + 2
    state = _rename_keys(
        network, (r"^blocks\.(\d+)", lambda match: f"block{int(match[1]) + 2}"), (r"^attention\.\d+", "attn_block"),
        (r"\.conv", ".c"), (r"\.bn(\d)", r".b\1"), ("^linear", "l1"), ("^last", f"b{last}"), ("^head", f"c{last}"),
    )  # fmt: skip
    for key in [key for key in state if ".gain." in key]:
        tables = [1 + state.pop(key), state.pop(key.replace("gain", "bias"))]
        state[key.replace("gain", "embed")] = torch.cat(tables, dim=1)
    return {"model_state_dict": _add_spectral_norm(state, "embed") if spectral else state, "global_step": 1}


def convert_to_pretrained_biggan(network, directory, row_indices=(20, 20), row_weights=(1, 0)):
    """Also write config.json. The network's statistics are the rows `row_indices`, weighted by `row_weights`."""
    position = network.config["attention_layer_position"]

    def renumber_layer(match):
        return f"generator.layers.{int(match[2]) + (match[1] == 'blocks' and 0 <= position <= int(match[2]))}."

    state = _rename_keys(
        network, (r"^(blocks|attention)\.(\d+)\.", renumber_layer), (r"\.(bn|conv)\.(\d)", r".\1_\2"),
        (r"\.gain\.", ".scale."), (r"\.bias\.", ".offset."), (r"\.(theta|phi|g)\.", r".snconv1x1_\1."),
        (r"\.o\.", ".snconv1x1_o_conv."), (r"(\.bn)?\.running_(\w+)", r".running_\2s"), ("^shared", "embeddings"),
        ("^linear", "generator.gen_z"), ("^last", "generator.bn"), ("^head", "generator.conv_to_rgb"),
    )  # fmt: skip
    state = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    for key, tensor in state.items():
        if "running" in key:
            state[key] = 1 + torch.rand(51, len(tensor))
            state[key][row_indices[0]] = (tensor - row_weights[1] * state[key][row_indices[1]]) / row_weights[0]
        elif "to_rgb" in key:
            state[key] = torch.cat([tensor, torch.randn(network.head.in_channels - 3, *tensor.shape[1:])])
    state["embeddings.weight"] = state["embeddings.weight"].T.contiguous()
    (directory / "config.json").write_text(json.dumps(network.config | {"eps": 1e-4, "n_stats": 51}))
    return _add_spectral_norm(state, "embeddings")


def save_checkpoint(content, path):
    save_file(content, path) if path.suffix == ".safetensors" else torch.save(content, path)
    return path
