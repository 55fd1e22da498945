"""The label selects a Gaussian mixture over image codes, and the rest of the generator sees only the code.

Layers that read the label learn a texture for each class. It separates the synthetic classes but not the real ones,
so a classifier that trains on the synthetic images relies on it and then fails on real images.
"""

import torch
from torch import Tensor, nn

from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.conditional_norm import ProjectedBatchNorm

LAYOUT_DIM, TEXTURE_DIM = 48, 24
CODE_DIM = LAYOUT_DIM + TEXTURE_DIM
"""A code holds the principal components of an image's thumbnail, followed by those of its pretrained features."""
COMPONENT_COUNT, COMPONENT_RANK = 6, 16
PRIOR_Z_DIM = 1 + COMPONENT_RANK + CODE_DIM
"""The number of leading entries of z that determine the code."""
UNUSED_THRESHOLD = 100.0

_STYLE_DIM, _STYLE_INIT_SCALE = 64, 0.3
_RAMP_SLOPE = 10.0


class MixtureConditioner(Conditioner):
    """code = factors[label, j] . (1, u) + shared_factor . v, where z = (selector, u, v, ...).

    Component j applies from `thresholds[label, j]` to the next threshold of the selector. A short linear ramp joins
    adjacent components, so that the image is continuous in z and rounding cannot select another component.
    The buffers are fitted to the data before training; see cgan_train.regularizers.mixture_fit.
    """

    outputs_code = True
    thresholds: Tensor
    factor_increments: Tensor
    """[classes, components x (1 + rank), CODE_DIM]: each component's factors minus its predecessor's."""
    shared_factor: Tensor

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.stem_in_features, row_count = CODE_DIM, COMPONENT_COUNT * (1 + COMPONENT_RANK)
        self.register_buffer("thresholds", torch.zeros(architecture.classes, COMPONENT_COUNT))
        self.register_buffer("factor_increments", torch.zeros(architecture.classes, row_count, CODE_DIM))
        self.register_buffer("shared_factor", torch.eye(CODE_DIM))
        self.style = nn.Sequential(
            nn.Linear(CODE_DIM, 2 * _STYLE_DIM), nn.LeakyReLU(0.2), nn.Linear(2 * _STYLE_DIM, _STYLE_DIM)
        )

    def compute_stem_input(self, z: Tensor, label: Tensor) -> Tensor:
        """Return the code."""
        selector, u, v = z[:, :PRIOR_Z_DIM].split([1, COMPONENT_RANK, CODE_DIM], dim=1)
        ramps = ((selector - self.thresholds[label]) * _RAMP_SLOPE + 0.5).clamp(0, 1)
        coefficients = ramps[:, :, None] * nn.functional.pad(u, (1, 0), value=1.0)[:, None]
        return (coefficients.flatten(1)[:, None] @ self.factor_increments[label])[:, 0] + v @ self.shared_factor

    def build_norm(self, channels: int) -> nn.Module:
        norm = ProjectedBatchNorm(channels, _STYLE_DIM)
        with torch.no_grad():
            norm.gain.weight.mul_(_STYLE_INIT_SCALE)
            norm.bias.weight.mul_(_STYLE_INIT_SCALE)
        return norm
