"""How a generator uses the label or another condition: in its input, in its normalization layers, or in both."""

from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.generators.conditioning.concat import ConcatConditioner
from cgan_train.networks.generators.conditioning.image import ImageConditioner
from cgan_train.networks.generators.conditioning.joint import JointConditioner
from cgan_train.networks.generators.conditioning.mixture import MixtureConditioner
from cgan_train.networks.generators.conditioning.norm import EmbeddingAndNormConditioner, NormConditioner
from cgan_train.networks.generators.conditioning.predicted import PredictedConditioner
from cgan_train.networks.generators.conditioning.product import ProductConditioner
from cgan_train.networks.generators.conditioning.shared import SharedEmbeddingConditioner
from cgan_train.networks.generators.conditioning.spade import SpadeConditioner

CONDITIONERS: dict[str, type[Conditioner]] = {
    "concat": ConcatConditioner,
    "product": ProductConditioner,
    "norm": NormConditioner,
    "concat_norm": EmbeddingAndNormConditioner,
    "shared": SharedEmbeddingConditioner,
    "joint": JointConditioner,
    "mixture": MixtureConditioner,
    "predicted": PredictedConditioner,
    "spade": SpadeConditioner,
    "image": ImageConditioner,
}
