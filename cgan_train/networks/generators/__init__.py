"""Generators. Each maps z [N, z_dim] and `label` [N], or another condition, to images [N, C, H, W] in [-1, 1]."""

from collections.abc import Callable

from torch import nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.dcgan import DcganGenerator
from cgan_train.networks.generators.fcgan import FcganGenerator
from cgan_train.networks.generators.mlp import MlpGenerator
from cgan_train.networks.generators.photo import PhotoGenerator
from cgan_train.networks.generators.plain import PlainGenerator
from cgan_train.networks.generators.resnet import build_resnet
from cgan_train.networks.generators.shuffle import ShuffleGenerator
from cgan_train.networks.generators.unet import UNet

GENERATORS: dict[str, Callable[[Architecture], nn.Module]] = {
    "shuffle": ShuffleGenerator,
    "photo": PhotoGenerator,
    "plain": PlainGenerator,
    "resnet": build_resnet,
    "dcgan": DcganGenerator,
    "mlp": MlpGenerator,
    "fcgan": FcganGenerator,
    "unet": UNet,
}
