"""Concatenates the condition to the image (Mirza and Osindero, 2014) or to a hidden feature map."""

from torch import nn

from cgan_data.conditions import Condition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.discriminators.conditioning.base import ConditionConcat, Head
from cgan_train.networks.layers.encoding import ConditionEncoding

_EMBEDDING_DIM = 128


class ConcatInput(Head):
    condition_types, has_class_loss = (Condition,), False

    @staticmethod
    def build_concat(architecture: Architecture, stage_count: int) -> ConditionConcat:
        encoding = ConditionEncoding(architecture.condition, architecture.classes)
        return ConditionConcat(encoding, encoding.channels, 0)


class ConcatHidden(Head):
    """Concatenates a label embedding to the input of the backbone's middle stage."""

    has_class_loss = False

    @staticmethod
    def build_concat(architecture: Architecture, stage_count: int) -> ConditionConcat:
        embedding = nn.Embedding(architecture.classes, _EMBEDDING_DIM)
        nn.init.xavier_uniform_(embedding.weight)
        return ConditionConcat(embedding, _EMBEDDING_DIM, stage_count // 2)
