"""Two fully connected hidden layers."""

import math

from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning import CONDITIONERS


class MlpGenerator(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        (height, width, channels), hidden_dim = architecture.shape, architecture.widths[-1]
        self.condition = CONDITIONERS[architecture.conditioning](architecture, 2)
        self.layers = nn.ModuleList(
            nn.Linear(in_features, hidden_dim) for in_features in (self.condition.stem_in_features, hidden_dim)
        )
        self.norms = nn.ModuleList(self.condition.build_norm(hidden_dim) for _ in self.layers)
        self.image_shape = (channels, height, width)
        self.to_image = nn.Linear(hidden_dim, math.prod(self.image_shape))

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        x, conditions = self.condition(z, label)
        for layer, norm, condition in zip(self.layers, self.norms, conditions, strict=True):
            x = functional.leaky_relu(norm(layer(x)[:, :, None, None], condition), 0.2).flatten(1)
        return self.to_image(x).tanh().unflatten(1, self.image_shape)
