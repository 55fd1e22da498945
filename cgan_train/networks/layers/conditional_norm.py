"""Conditional batch norm (de Vries et al., 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

_FUSED_DTYPES = (torch.float32, torch.bfloat16)


def apply_modulated_batch_norm(norm: nn.BatchNorm2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """Return norm(x) * gain + bias, for `gain` and `bias` of shape [N, C].

    Training on a CPU is limited by memory bandwidth, so it uses a fused form with fewer passes over `x`.
    """
    if not norm.training or norm.momentum is None or not x.is_cpu or x.dtype not in _FUSED_DTYPES:
        return torch.addcmul(bias[:, :, None, None], norm(x), gain[:, :, None, None])
    mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, norm.momentum)
    return _ModulatedBatchNorm.apply(x, gain.float(), bias.float(), mean.float(), (variance.float() + norm.eps).rsqrt())


class _ModulatedBatchNorm(torch.autograd.Function):
    """Never stores the normalized tensor u = (x - mean) * inv_std. With means over the batch and the pixels:

    dx = inv_std * (gain * dy - mean(gain * dy) - u * mean(gain * dy * u))
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, inv_std: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, mean, inv_std)
        scale = gain * inv_std
        return torch.addcmul(_broadcast_like(x, bias - scale * mean), x, _broadcast_like(x, scale))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, mean, inv_std = ctx.saved_tensors
        d_bias, dx, element_count = dy.sum(dim=(2, 3)).float(), dy * x, x.numel() // x.shape[1]
        d_gain = (dx.sum(dim=(2, 3)) - mean * d_bias) * inv_std
        slope = -inv_std.square() * (gain * d_gain).sum(dim=0) / element_count
        offset = -inv_std * (gain * d_bias).sum(dim=0) / element_count - slope * mean
        torch.addcmul(_broadcast_like(x, offset), x, _broadcast_like(x, slope), out=dx)
        return dx.addcmul_(dy, _broadcast_like(x, gain * inv_std)), d_gain, d_bias, None, None


def _broadcast_like(x: Tensor, values: Tensor) -> Tensor:
    """Reshape `values` to broadcast over `x`, in its dtype. Mixed dtypes would convert all of `x`."""
    return values.to(x.dtype)[..., None, None]


class ConditionalBatchNorm(nn.Module):
    """y = gain[label] * (x - mean) / std + bias[label], with statistics shared by all classes."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.gain = nn.Embedding(class_count, channels)
        self.bias = nn.Embedding(class_count, channels)
        nn.init.ones_(self.gain.weight)
        nn.init.zeros_(self.bias.weight)

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        return apply_modulated_batch_norm(self.norm, x, self.gain(label), self.bias(label))


class ProjectedBatchNorm(nn.Module):
    """Conditional batch norm with gain = 1 + W c and bias = V c, for a vector c."""

    def __init__(self, channels: int, in_features: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.gain, self.bias = (
            nn.Linear(in_features, channels, bias=False),
            nn.Linear(in_features, channels, bias=False),
        )

    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        return apply_modulated_batch_norm(self.norm, x, 1 + self.gain(vector), self.bias(vector))
