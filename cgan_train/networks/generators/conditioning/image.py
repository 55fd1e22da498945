"""An input image, which an encoder-decoder translates to the output image (Isola et al., 2017)."""

from torch import Tensor

from cgan_data.conditions import ImageCondition
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.generators.conditioning.base import Conditioner
from cgan_train.networks.layers.encoding import ConditionEncoding, pad_to_last_feature_map


class ImageConditioner(Conditioner):
    """Outputs a feature map [N, `stem_in_features`, H, W] instead of a vector. Each stage's condition is z."""

    condition_type, outputs_feature_map = ImageCondition, True

    def __init__(self, architecture: Architecture, stage_count: int) -> None:
        super().__init__(architecture, stage_count)
        self.encoding = ConditionEncoding(architecture.condition)
        self.stem_in_features = self.encoding.channels

    def compute_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, list[Tensor]]:
        return pad_to_last_feature_map(self.encoding(label), self.architecture), [z] * self.stage_count
