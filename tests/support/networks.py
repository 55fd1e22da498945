"""Generators as users write them, sharing no code with cgan's own."""

import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from cgan_serve.model_file.container import ModelFile


class Norm(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.norm, self.table = nn.BatchNorm2d(channels, affine=False), nn.Embedding(classes, 2 * channels)

    def forward(self, x, label):
        gain, bias = self.table(label).chunk(2, dim=1)
        channels = x.shape[1]
        return gain.view(-1, channels, 1, 1) * self.norm(x) + bias.view(-1, channels, 1, 1)


class Block(nn.Module):
    def __init__(self, inputs, outputs, classes, wrap):
        super().__init__()
        self.norm1, self.conv1 = Norm(inputs, classes), wrap(nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm2, self.conv2 = Norm(outputs, classes), wrap(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut, self.up = wrap(nn.Conv2d(inputs, outputs, 1)), nn.Upsample(scale_factor=2)

    def forward(self, x, label):
        h = self.conv1(self.up(functional.relu(self.norm1(x, label))))
        return self.shortcut(self.up(x)) + self.conv2(functional.relu(self.norm2(h, label)))


class ResNet(nn.Module):
    def __init__(self, classes, widths=(12, 8, 8), base=(4, 4), channels=3, wrap=lambda layer: layer, last=torch.tanh):
        super().__init__()
        self.classes, self.base, self.last = classes, (widths[0], *base), last
        self.stem = wrap(nn.Linear(8, int(np.prod(self.base))))
        self.blocks = nn.ModuleList(Block(*pair, classes, wrap) for pair in pairwise(widths))
        self.norm, self.head = nn.BatchNorm2d(widths[-1]), nn.Conv2d(widths[-1], channels, 3, padding=1)

    def forward(self, z, label):
        x = self.stem(z).view(-1, *self.base)
        for block in self.blocks:
            x = block(x, label)
        return self.last(self.head(functional.relu(self.norm(x))))


def calibrate_batch_norm(network):
    """Accumulate batch norm statistics for the network's weights, and return it in eval mode."""
    for _ in range(20):
        network(torch.randn(16, 8), torch.randint(network.classes, (16,)))
    return network.eval()


def run_to_pixels(network, z, labels, low=-1):
    with torch.no_grad():
        images = network(torch.as_tensor(z), torch.as_tensor(labels))
    return ((images - low) / (1 - low) * 255).round().permute(0, 2, 3, 1).numpy()


def replace_metadata(model, **changes):
    """Return the bytes of the model file with `changes` applied to its metadata."""
    proto = onnx.load(model)
    del proto.metadata_props[:]
    values = ModelFile.read(model).metadata.to_dict() | json.loads(json.dumps(changes, default=vars))
    return ModelFile.from_onnx("", proto.SerializeToString(), SimpleNamespace(to_dict=lambda: values)).content


def get_max_pixel_difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second.astype(int)).max()


def compute_psnr(first, second):
    assert first.shape == second.shape
    return 10 * np.log10(255**2 / max(np.square(first.astype(float) - second).mean(), 1e-9))


def read_directory_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
