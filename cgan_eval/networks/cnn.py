"""The CNN that is trained from scratch. Trained on real images, it also predicts labels and extracts features."""

import numpy as np
import torch
from torch import Tensor, nn

from cgan_data.images.transforms import Shape

_MAX_STEM_SIDE, _MAX_BODY_SIDE = 32, 16
_LOGIT_SCALE = 1 / 8
_PREDICTION_BATCH_SIZE = 128


def is_small_grayscale(shape: Shape) -> bool:
    """Images such as MNIST's need a fraction of the computation that photographs need."""
    return max(shape[:2]) <= _MAX_STEM_SIDE and shape[2] == 1


def _make_conv_block(in_channels: int, out_channels: int, *, pool: bool = False, stride: int = 1) -> nn.Sequential:
    """The kernel is wider than the stride, so it skips no pixel. Pooling comes first, to make batch norm cheaper."""
    convolution = nn.Conv2d(in_channels, out_channels, 2 * stride + 1, stride, padding=stride, bias=False)
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(out_channels, momentum=0.3), nn.ReLU(inplace=True))


class Cnn(nn.Module):
    """Five or six convolutions of up to `4 * width` channels. All methods take uint8 images [N, H, W, C]."""

    def __init__(self, shape: Shape, class_count: int, width: int) -> None:
        super().__init__()
        side, channels = max(shape[:2]), shape[2]
        stride = 2 if is_small_grayscale(shape) or side <= _MAX_BODY_SIDE else -(-side // _MAX_STEM_SIDE)
        if side > stride * _MAX_BODY_SIDE:
            stem = [_make_conv_block(channels, 16, stride=stride), _make_conv_block(16, width, pool=True)]
        else:
            stem = [_make_conv_block(channels, width, stride=stride)]
        self.body = nn.Sequential(
            *stem,
            _make_conv_block(width, 2 * width, pool=True),
            _make_conv_block(2 * width, 2 * width),
            _make_conv_block(2 * width, 4 * width, pool=True),
            _make_conv_block(4 * width, 4 * width),
        )
        self.head = nn.Linear(4 * width, class_count)
        self.shape = shape
        self.name = f"{len(self.body)}-layer CNN trained from scratch ({4 * width} features)"

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the logits."""
        features = self.body(images.permute(0, 3, 1, 2).float() / 127.5 - 1).amax(dim=(2, 3))
        return features, _LOGIT_SCALE * self.head(features)

    @torch.no_grad()
    def predict(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the features and the logits on the CPU, computed in batches."""
        batches = np.split(images, range(_PREDICTION_BATCH_SIZE, len(images), _PREDICTION_BATCH_SIZE))
        outputs = [self(torch.tensor(batch, device=self.head.weight.device)) for batch in batches]
        features, logits = (torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True))
        return features, logits

    def extract_features(self, images: np.ndarray) -> Tensor:
        return self.predict(images)[0]

    def predict_labels(self, images: np.ndarray) -> Tensor:
        return self.predict(images)[1].argmax(dim=1)

    def compute_accuracy(self, images: np.ndarray, labels: np.ndarray) -> float:
        return float((self.predict_labels(images).numpy() == labels).mean())
