"""A backbone and a conditioning head, at one scale or several."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_train.networks.architecture import Architecture, select_attention_stage
from cgan_train.networks.discriminators.backbones import BACKBONES
from cgan_train.networks.discriminators.backbones.base import Backbone
from cgan_train.networks.discriminators.conditioning import HEADS
from cgan_train.networks.layers.attention import SelfAttention

_MIN_SIDE = 8
_PIXEL_SCORE_WEIGHT = 2  # Relative to one branch.


@dataclass(frozen=True, kw_only=True)
class DiscriminatorSpec:
    """The hyperparameters that the discriminator does not share with the generator's `Architecture`."""

    backbone: str
    conditioning: str
    widths: tuple[int, ...]
    """Channels at each resolution, from the image's downward."""
    negative_slope: float
    dropout: float
    scale_count: int
    returns_all_features: bool


class Discriminator(nn.Module):
    """Maps images [N, C, H, W] and their conditions to scores, which are higher for real images, and features [N, F].

    Scores are [N] or [N, patches]. The features are the head's input or, with `returns_all_features`, the outputs of
    all stages, weighted so that each stage contributes equally to a mean. `coarser` runs at half the resolution.
    Each of `branches` scores one feature map of the pretrained network.
    """

    def __init__(self, spec: DiscriminatorSpec, architecture: Architecture, backbone: Backbone | None = None) -> None:
        super().__init__()
        shape, head_type = architecture.shape, HEADS[spec.conditioning]
        backbone = backbone or BACKBONES[spec.backbone](shape, spec.widths, spec.negative_slope)
        sides = [max(stage.size) for stage in backbone.stages if stage.size]
        attention_index = select_attention_stage(sides, architecture.attention) if sides else None
        self._flattens_images, self._returns_all_features = not sides, spec.returns_all_features
        self._uses_sum_pooling, self._scores_patches = backbone.uses_sum_pooling, backbone.scores_patches
        self.join = head_type.build_concat(architecture, len(backbone.stages))
        self.stages = nn.ModuleList()
        channels = math.prod(shape) if self._flattens_images else shape[2]
        for index, stage in enumerate(backbone.stages):
            if self.join and index == self.join.stage_index:
                channels += self.join.channels
            layers = nn.Sequential(stage.build(channels))
            if index == attention_index:
                layers.append(SelfAttention(stage.channels))
            if spec.dropout:
                layers.append(nn.Dropout(spec.dropout))
            self.stages.append(layers)
            channels = stage.channels
        is_flattened = not (self._uses_sum_pooling or self._scores_patches)
        self.feature_count = channels * (math.prod(backbone.stages[-1].size or ()) if is_flattened else 1)
        self.head = head_type.from_architecture(self.feature_count, architecture)
        half_size = replace(architecture, shape=(shape[0] // 2, shape[1] // 2, shape[2]))
        has_coarser_scale = spec.scale_count > 1 and max(half_size.shape[:2]) >= _MIN_SIDE
        coarser_spec = replace(spec, scale_count=spec.scale_count - 1)
        self.coarser = Discriminator(coarser_spec, half_size) if has_coarser_scale else None
        self.branches = nn.ModuleList(
            Discriminator(spec, replace(architecture, shape=feature_shape), branch)
            for feature_shape, branch in backbone.feature_branches
        )

    def forward(self, images: Tensor, conditions: Tensor, *feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        scores, features = self._run_scales(images, conditions)
        if self.branches:
            scores *= _PIXEL_SCORE_WEIGHT
            scores += [branch(x, conditions)[0] for branch, x in zip(self.branches, feature_maps, strict=True)]
        if not self._returns_all_features:
            return _concatenate_scores(scores), features[0][-1]
        outputs = [output.flatten(1) for scale_features in features for output in scale_features[:-1]]
        mean_size = sum(output.shape[1] for output in outputs) / len(outputs)
        all_scores = _concatenate_scores(scores)
        return all_scores, torch.cat([output * (mean_size / output.shape[1]) for output in outputs], dim=1)

    def _run_scales(self, images: Tensor, conditions: Tensor) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Return each scale's scores, and each scale's stage outputs followed by its head's input."""
        # One-channel images match both memory formats, so only explicit strides keep later layers channels-last.
        x = images.flatten(1) if self._flattens_images else images.to(memory_format=torch.channels_last)
        outputs = []
        for index, stage in enumerate(self.stages):
            x = stage(self.join(x, conditions) if self.join and index == self.join.stage_index else x)
            outputs.append(x)
        if self._scores_patches:
            head_input = x.permute(0, 2, 3, 1).flatten(1, 2)
        else:
            head_input = x.relu().sum(dim=(2, 3)) if self._uses_sum_pooling else x.flatten(1)
        scores, features = (
            self.coarser._run_scales(functional.avg_pool2d(images, 2), conditions) if self.coarser else ([], [])
        )
        return [self.head(head_input, conditions), *scores], [[*outputs, head_input], *features]


def _concatenate_scores(scores_by_scale: list[Tensor]) -> Tensor:
    """Repeat the scores of coarser scales, so that each scale contributes about equally to a mean."""
    if len(scores_by_scale) == 1:
        return scores_by_scale[0]
    matrices = [scores.reshape(len(scores), -1) for scores in scores_by_scale]
    return torch.cat([matrix.repeat(1, round(matrices[0].shape[1] / matrix.shape[1])) for matrix in matrices], dim=1)
