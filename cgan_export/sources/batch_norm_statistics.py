"""Compares a generator's stored batch norm statistics with its activations, and measures those that are missing.

Calls of `functional.batch_norm` are intercepted, so a hand-written layer is handled like `nn.BatchNorm2d`.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cgan_base.errors import InputError, format_list
from cgan_serve.model_file.metadata import NORMAL, UNIFORM_INTERVALS, Noise
from cgan_serve.model_file.noise import NoiseRange

_BATCH_SIZE, _BATCH_COUNT = 32, 16
_SIGNATURE = inspect.signature(functional.batch_norm)
# Mean KL divergences per channel, in nats, between measured and stored statistics.
_MAX_MATCHING_DIVERGENCE, _MIN_MISMATCH_RATIO = 0.02, 10


class _Moments:
    """Accumulates the per-channel mean and variance of batches [N, C, ...] of equal size."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []

    def add_batch(self, batch: Tensor) -> None:
        self._batches.append(torch.var_mean(batch, [0, *range(2, batch.ndim)], correction=0))

    def compute_mean_and_variance(self) -> tuple[Tensor, Tensor]:
        variances, means = (torch.stack(values) for values in zip(*self._batches, strict=True))
        return means.mean(0), variances.mean(0) + means.var(0, correction=0)


class _BatchNormHook(TorchFunctionMode):
    """Passes the arguments of each eval-mode batch norm, by name, to `hook`, which may modify them."""

    def __init__(self, hook: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **(kwargs or {}))
        arguments = _SIGNATURE.bind(*args, **(kwargs or {})).arguments
        if not arguments["training"]:
            self._hook(arguments)
        return func(**arguments)


def _generate_batches(z_dim: int, class_count: int, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (z, label) as in training: without the default truncation, and with all classes equally frequent."""
    image_count = _BATCH_SIZE * _BATCH_COUNT
    labels = torch.randperm(max(image_count, class_count), generator=torch.Generator().manual_seed(0)) % class_count
    z = torch.from_numpy(noise.generate_z([NoiseRange(1, 0, image_count, None)], z_dim))
    return zip(z.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=False)


def _find_initial_statistics(generator: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Return (mean, variance) by layer name, where they are still all 0 and all 1 (or 0).

    `num_batches_tracked` is no evidence: old checkpoints lack it, and it also counts when the momentum is 0.
    """
    statistics = {}
    for name, layer in generator.named_modules():
        tensors = dict(layer.named_buffers(recurse=False)) | dict(layer.named_parameters(recurse=False))
        for key, mean in tensors.items():
            variance = tensors.get(key.replace("mean", "var"), tensors.get(key.replace("mean", "variance")))
            if "mean" not in key or variance is None or mean.any():
                continue
            if (variance == 1).all() or not variance.any():
                statistics[re.sub(r"^(generator\.|module\.)+", "", name)] = mean, variance
    return statistics


@torch.no_grad()
def measure_missing_statistics(generator: nn.Module, z_dim: int, class_count: int, noise: Noise) -> list[str]:
    """Measure, in place, the statistics that were never accumulated, and return their layers' names.

    `generator` is in eval mode and takes z [N, D] and label [N]. A layer that uses such statistics but does not
    pass them to `functional.batch_norm` cannot be measured, and raises InputError.
    """
    statistics = _find_initial_statistics(generator)
    if not statistics:
        return []
    # `.data` is another tensor object, so layers are identified by their memory.
    layer_names = {mean.data_ptr(): name for name, (mean, _) in statistics.items()}
    moments: dict[str, _Moments] = {}

    def use_batch_statistics(arguments: dict[str, Any]) -> None:
        if (name := layer_names.get(arguments["running_mean"].data_ptr())) is not None:
            moments.setdefault(name, _Moments()).add_batch(arguments["input"])
            arguments.update(running_mean=None, running_var=None, training=True)

    with _BatchNormHook(use_batch_statistics):
        for inputs in _generate_batches(z_dim, class_count, noise):
            generator(*inputs)
    for name, layer_moments in moments.items():
        for stored, measured in zip(statistics.pop(name), layer_moments.compute_mean_and_variance(), strict=True):
            stored.copy_(measured)
    if statistics and _uses_means(generator, [mean for mean, _ in statistics.values()], inputs):
        raise InputError(
            f"The batch norm statistics of {format_list(statistics, 4)} were never accumulated, and export can measure "
            "only those of torch's batch_norm. Run some batches in training mode, and save the weights again."
        )
    return list(moments)


def _uses_means(generator: nn.Module, means: list[Tensor], inputs: tuple[Tensor, Tensor]) -> bool:
    """Return whether the output depends on `means`, which are all zero and are left so."""
    for mean in means:
        mean.fill_(torch.nan)
    is_used = bool(generator(*inputs).isnan().any())
    for mean in means:
        mean.zero_()
    return is_used


class _FirstBatchNormReached(BaseException):
    """Ends a forward pass early. Its argument is the batch norm's arguments by name."""


def _stop_forward(arguments: dict[str, Any]) -> None:
    raise _FirstBatchNormReached(arguments)


@torch.no_grad()
def _compute_divergence(generator: nn.Module, z_dim: int, class_count: int, noise: Noise) -> float:
    """Return the KL divergence of the first batch norm's input from its statistics, or NaN if there is none."""
    moments, arguments = _Moments(), None
    for inputs in _generate_batches(z_dim, class_count, noise):
        try:
            with _BatchNormHook(_stop_forward):
                generator(*inputs)
            return torch.nan
        except _FirstBatchNormReached as stop:
            arguments = stop.args[0]
            moments.add_batch(arguments["input"])
    assert arguments is not None
    mean, variance = moments.compute_mean_and_variance()
    stored_variance = arguments["running_var"] + 1e-12
    ratio = (variance + 1e-12) / stored_variance
    return float((ratio - 1 - ratio.log() + (mean - arguments["running_mean"]) ** 2 / stored_variance).mean() / 2)


def validate_normal_noise(generator: nn.Module, z_dim: int, class_count: int) -> None:
    """Raise InputError if the first batch norm's statistics show that `generator` was trained on uniform noise."""
    divergence = _compute_divergence(generator, z_dim, class_count, Noise())
    if not divergence > _MAX_MATCHING_DIVERGENCE:
        return
    for distribution, (low, high) in UNIFORM_INTERVALS.items():
        alternative = _compute_divergence(generator, z_dim, class_count, Noise(distribution=distribution))
        if alternative < min(_MAX_MATCHING_DIVERGENCE, divergence / _MIN_MISMATCH_RATIO):
            raise InputError(
                f"The generator's batch norm statistics match noise that is uniform on [{low:g}, {high:g}], not "
                f"normal noise. Specify what it was trained on: --noise {distribution} or --noise {NORMAL} "
                "(`noise=` in Python)."
            )
