"""Concatenates the one-hot label to z (Mirza and Osindero, 2014)."""

import torch
from torch import Tensor

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.one_hot import OneHot


class ConcatConditioner(Conditioner):
    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.one_hot = OneHot(architecture.classes)
        self.stem_in_features += architecture.classes

    def compute_stem_input(self, z: Tensor, label: Tensor) -> Tensor:
        return torch.cat([z, self.one_hot(label)], dim=1)
