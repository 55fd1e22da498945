"""Discriminator backbones. Each module lists its stages, which `Discriminator` assembles."""

from collections.abc import Callable, Sequence

from cgan_data.images.transforms import Shape
from cgan_train.networks.discriminators.backbones import alternating, frozen, mlp, patch, plain, resnet
from cgan_train.networks.discriminators.backbones.base import Backbone

BACKBONES: dict[str, Callable[[Shape, Sequence[int], float], Backbone]] = {
    "plain": plain.build_backbone,
    "resnet": resnet.build_backbone,
    "mlp": mlp.build_backbone,
    "alternating": alternating.build_backbone,
    "patch": patch.build_backbone,
    "frozen": frozen.build_backbone,
}
"""Each takes the image shape, the channel counts from the image's resolution downward, and LeakyReLU's slope."""
