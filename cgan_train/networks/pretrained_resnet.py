"""The first three stages of a pretrained ResNet-18 or ResNet-34 (He et al., 2016), which are never trained."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cgan_base.dependencies import require_extra
from cgan_base.errors import InputError, get_first_line

STAGE_CHANNELS, STAGE_STRIDES = (64, 128, 256), (4, 8, 16)

_WEIGHTS_FILE = "model.safetensors"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_NORM_EPSILON = 1e-5


class PretrainedResNet(nn.Module):
    """Maps images [N, 1 or 3, H, W] in [-1, 1] to the feature map of each stage.

    `source` is a Hugging Face hub model, a directory or a safetensors file, with timm's and torchvision's key names.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, source: str) -> None:
        super().__init__()
        weights = _read_weights(source)
        mean, std = (torch.tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        self.register_buffer("scale", 0.5 / std)
        self.register_buffer("shift", (0.5 - mean) / std)
        try:
            self.stem = _load_conv(weights, "conv1", "bn1", stride=2)
            self.stages = nn.ModuleList(_load_stage(weights, index + 1) for index in range(len(STAGE_CHANNELS)))
            is_supported = tuple(stage.shape[1] for stage in self(torch.zeros(1, 3, 8, 8))) == STAGE_CHANNELS
        except (KeyError, RuntimeError):
            is_supported = False
        if not is_supported or "layer1.0.conv3.weight" in weights:
            raise InputError(f"features={source} is not a ResNet-18 or ResNet-34 with timm's or torchvision's keys.")
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = torch.addcmul(self.shift, images, self.scale).contiguous(memory_format=torch.channels_last)
        feature_maps = [functional.max_pool2d(self.stem(x), 3, 2, 1).relu_()]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class _BasicBlock(nn.Module):
    def __init__(self, weights: dict[str, Tensor], prefix: str) -> None:
        super().__init__()
        stride = 2 if f"{prefix}.downsample.0.weight" in weights else 1
        self.conv1 = _load_conv(weights, f"{prefix}.conv1", f"{prefix}.bn1", stride)
        self.conv2 = _load_conv(weights, f"{prefix}.conv2", f"{prefix}.bn2", stride=1)
        self.shortcut = (
            _load_conv(weights, f"{prefix}.downsample.0", f"{prefix}.downsample.1", 2) if stride == 2 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).add_(self.shortcut(x)).relu_()


def _load_stage(weights: dict[str, Tensor], stage_number: int) -> nn.Sequential:
    block_count = len({key.split(".")[1] for key in weights if key.startswith(f"layer{stage_number}.")})
    return nn.Sequential(*(_BasicBlock(weights, f"layer{stage_number}.{index}") for index in range(block_count)))


def _load_conv(weights: dict[str, Tensor], conv_name: str, norm_name: str, stride: int) -> nn.Conv2d:
    """Return the convolution with its batch norm folded in."""
    weight = weights[f"{conv_name}.weight"].float()
    mean, variance, gain, bias = (
        weights[f"{norm_name}.{name}"].float() for name in ("running_mean", "running_var", "weight", "bias")
    )
    out_channels, in_channels, size, _ = weight.shape
    conv = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, device="meta")
    conv.weight, conv.bias = fuse_conv_bn_weights(weight, None, mean, variance, _BATCH_NORM_EPSILON, gain, bias)
    return conv


def _read_weights(source: str) -> dict[str, Tensor]:
    require_extra("train", "huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    path = Path(source)
    try:
        if not path.exists():
            # The cached file takes precedence over a newer one, so that a resumed run keeps its features.
            cached = try_to_load_from_cache(source, _WEIGHTS_FILE)
            path = Path(cached if isinstance(cached, str) else hf_hub_download(source, _WEIGHTS_FILE))
        return load_file(path / _WEIGHTS_FILE if path.is_dir() else path)
    except Exception as error:  # The errors of the HTTP client and of safetensors share no other base class.
        raise InputError(
            f"Cannot load the feature network {source} from a local path or the Hugging Face hub: "
            f"{get_first_line(error).rstrip('.')}. Download its {_WEIGHTS_FILE} on another machine and add "
            "--set features=PATH, or train without it with --preset default."
        ) from None
