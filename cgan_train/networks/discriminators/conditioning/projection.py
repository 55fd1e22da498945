"""The projection discriminator (Miyato and Koyama, 2018)."""

from torch import Tensor, nn

from cgan_data.conditions import Condition, LabelCondition, VectorCondition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.discriminators.conditioning.base import Head
from cgan_train.networks.layers.encoding import ConditionEncoding


class Projection(Head):
    """score = psi(features) + embedding[label] . features. A vector condition's embedding is linear in it."""

    condition_types: tuple[type[Condition], ...] = (LabelCondition, VectorCondition)
    has_class_loss = False

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__(feature_count, class_count)
        self.embedding: nn.Module = nn.Embedding(class_count, feature_count)
        nn.init.xavier_uniform_(self.embedding.get_parameter("weight"))

    @classmethod
    def from_architecture(cls, feature_count: int, architecture: Architecture) -> Head:
        head = cls(feature_count, architecture.classes or 1)
        if architecture.condition:
            encoding = ConditionEncoding(architecture.condition)
            head.embedding = nn.Sequential(encoding, linear := nn.Linear(encoding.channels, feature_count, bias=False))
            nn.init.xavier_uniform_(linear.weight)
        return head

    def forward(self, features: Tensor, label: Tensor) -> Tensor:
        embedding = self.embedding(label)
        embedding = embedding[:, None] if features.ndim == 3 else embedding
        return super().forward(features, label) + (features * embedding).sum(-1)
