"""Discriminator heads: how the discriminator uses the label or another condition."""

from cgan_train.networks.discriminators.conditioning.acgan import AcGan
from cgan_train.networks.discriminators.conditioning.adcgan import AdcGan
from cgan_train.networks.discriminators.conditioning.base import Head, Unconditional
from cgan_train.networks.discriminators.conditioning.concat import ConcatHidden, ConcatInput
from cgan_train.networks.discriminators.conditioning.fcgan import FcGan
from cgan_train.networks.discriminators.conditioning.guided import Guided
from cgan_train.networks.discriminators.conditioning.projection import Projection
from cgan_train.networks.discriminators.conditioning.reacgan import ReacGan
from cgan_train.networks.discriminators.conditioning.tacgan import TacGan

HEADS: dict[str, type[Head]] = {
    "guided": Guided,
    "projection": Projection,
    "concat": ConcatInput,
    "concat_hidden": ConcatHidden,
    "acgan": AcGan,
    "fcgan": FcGan,
    "tacgan": TacGan,
    "adcgan": AdcGan,
    "reacgan": ReacGan,
    "none": Unconditional,
}
