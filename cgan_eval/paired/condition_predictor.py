"""A small CNN that predicts the condition from the image. It is the paired counterpart of the classifier."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cgan_data.conditions import Condition, MaskCondition, VectorCondition
from cgan_data.images.transforms import Shape
from cgan_eval.metrics.confusion import compute_confusion_matrix
from cgan_eval.metrics.pixels import get_downsampling_factor, to_float_tensor
from cgan_eval.paired.optimization import train_network
from cgan_train.networks.layers.encoding import ConditionEncoding

_BATCH_SIZE, _EPOCH_COUNT, _MIN_STEPS, _MAX_STEPS = 32, 3, 150, 1200
_BASE_CHANNELS, _FEATURE_COUNT, _MAX_FEATURE_MAP_SIDE = 16, 128, 32


def _make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class _VectorRegressor(nn.Module):
    """Returns features and one predicted vector per image. It has no global pooling, so it can predict positions."""

    def __init__(self, shape: Shape, output_count: int) -> None:
        super().__init__()
        height, width, channels = shape
        # A strided first layer keeps large images cheap. Its kernel is wider than its stride, so it skips no pixel.
        stride = -(-max(height, width) // _MAX_FEATURE_MAP_SIDE)
        self.body = nn.Sequential()
        for out_channels in (32, 64, 64):
            self.body.append(nn.Conv2d(channels, out_channels, 2 * stride + 1, stride, padding=stride, bias=False))
            height, width = -(-height // stride), -(-width // stride)
            pool_size = min(height, 2), min(width, 2)
            self.body.extend([nn.MaxPool2d(pool_size), nn.BatchNorm2d(out_channels), nn.ReLU()])
            height, width, channels, stride = height // pool_size[0], width // pool_size[1], out_channels, 1
        self.body.extend([nn.Flatten(), nn.Linear(height * width * channels, _FEATURE_COUNT), nn.ReLU()])
        self.head = nn.Linear(_FEATURE_COUNT, output_count)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(images.to(memory_format=torch.channels_last))
        return features, self.head(features)


class _UNet(nn.Module):
    """Returns pooled encoder features and a per-pixel prediction for the images downsampled by `stride`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride, widths = stride, [_BASE_CHANNELS * 2**level for level in (0, 1, 2, 2)]
        self.encoder = nn.ModuleList(map(_make_conv_block, [in_channels, *widths], widths, (1, 2, 2, 2)))
        self.encoder[-1].append(_make_conv_block(widths[-1], widths[-1]))  # type: ignore[operator]
        self.decoder = nn.ModuleList(map(_make_conv_block, widths[:0:-1], widths[-2::-1]))
        self.head = nn.Conv2d(_BASE_CHANNELS, out_channels, 3, padding=1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.avg_pool2d(images, self.stride, ceil_mode=True)
        levels = [x := block(x.contiguous(memory_format=torch.channels_last)) for block in self.encoder]
        for block, skip in zip(self.decoder, levels[-2::-1], strict=True):
            x = skip + functional.interpolate(block(x), skip.shape[2:])
        return torch.cat([level.mean(dim=(2, 3)) for level in levels], dim=1), self.head(x)


class ConditionPredictor:
    """Regresses a vector or an input image. The constructor trains it on `images` and their `conditions`."""

    metric_name = "R²"
    _compute_loss: Callable[[Tensor, Tensor], Tensor] = staticmethod(functional.mse_loss)

    def __init__(
        self,
        condition: Condition,
        images: np.ndarray,
        conditions: np.ndarray,
        step_count: int,
        device: torch.device,
        on_step: Callable[[], object],
    ) -> None:
        _, height, width, channels = images.shape
        self.name = f"small CNN trained to recover the {condition.name} from real images"
        self._condition, self._encoding = condition, ConditionEncoding(condition)
        self._stride, self._device = get_downsampling_factor(height, width), device
        self._network = (
            _VectorRegressor((height, width, channels), self._encoding.channels)
            if isinstance(condition, VectorCondition)
            else _UNet(channels, self._encoding.channels, self._stride)
        ).to(device)

        def compute_loss(indices: np.ndarray) -> Tensor:
            targets = self._encode_targets(conditions[indices]).to(device, non_blocking=True)
            return self._compute_loss(self._run_network(images[indices])[1], targets)

        train_network(self._network, compute_loss, len(images), step_count, _BATCH_SIZE, on_step)

    def _run_network(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._network(2 * to_float_tensor(images).to(self._device, non_blocking=True) - 1)

    @torch.no_grad()
    def extract_features(self, images: np.ndarray) -> Tensor:
        return torch.cat([self._run_network(images[batch])[0] for batch in _split_into_batches(len(images))]).cpu()

    @torch.no_grad()
    def compute_score(self, images: np.ndarray, conditions: np.ndarray) -> float:
        """Return the metric `metric_name` of the predictions for `images` against `conditions`."""
        return self._compute_metric(
            (self._run_network(images[batch])[1].cpu(), self._encode_targets(conditions[batch]))
            for batch in _split_into_batches(len(images))
        )

    def _encode_targets(self, conditions: np.ndarray) -> Tensor:
        encoded = self._encoding(torch.tensor(conditions))
        return encoded if encoded.ndim == 2 else functional.avg_pool2d(encoded, self._stride, ceil_mode=True)

    def _compute_metric(self, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
        """Return the fraction of the targets' variance that is explained. A batch is (predictions, targets)."""
        predictions, targets = map(torch.cat, zip(*batches, strict=True))
        variance = targets.var(dim=0, correction=0).mean().clamp(min=1e-12)
        return 1 - float((predictions - targets).square().mean() / variance)


class _MaskPredictor(ConditionPredictor):
    """Classifies each pixel as one of the mask's values."""

    metric_name = "mean IoU"
    _compute_loss = staticmethod(functional.cross_entropy)

    def _encode_targets(self, conditions: np.ndarray) -> Tensor:
        masks = conditions[:, :: self._stride, :: self._stride]
        return torch.from_numpy(np.searchsorted(self._condition.values, masks))

    def _compute_metric(self, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
        """Return the mean IoU over the mask values that occur in the targets."""
        matrices = [
            compute_confusion_matrix(targets.flatten(), logits.argmax(1).flatten(), self._encoding.channels)
            for logits, targets in batches
        ]
        matrix = torch.stack(matrices).sum(0)
        iou = matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())
        return float(iou[matrix.sum(1) > 0].mean())


def get_predictor_class(condition: Condition) -> type[ConditionPredictor]:
    return _MaskPredictor if isinstance(condition, MaskCondition) else ConditionPredictor


def get_step_count(real_image_count: int) -> int:
    return min(max(_EPOCH_COUNT * real_image_count // _BATCH_SIZE, _MIN_STEPS), _MAX_STEPS)


def _split_into_batches(image_count: int) -> list[slice]:
    return [slice(start, start + _BATCH_SIZE) for start in range(0, image_count, _BATCH_SIZE)]
