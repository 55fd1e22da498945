"""Reads another project's state dict, and rejects keys that are missing, unused or of the wrong shape."""

from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from cgan_base.errors import InputError, format_list


class StateDictReader:
    def __init__(self, path: Path, tensors: Mapping[str, object], project: str, supported_models: str) -> None:
        self.path, self.project, self._supported_models, self._tensors = path, project, supported_models, tensors
        self._unused_keys = dict.fromkeys(key for key in tensors if not key.endswith(".num_batches_tracked"))
        self._uses_power_iteration = any(key.endswith(".u0") for key in tensors)

    def make_error(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} looks like a {self.project} generator, but {reason}. cgan supports {self._supported_models}."
        )

    def has_name(self, name: str) -> bool:
        """Return whether `name` is a key or the name of a layer."""
        return any(key == name or key.startswith(f"{name}.") for key in self._tensors)

    def list_numbered_layers(self, pattern: str, start: int = 0) -> list[str]:
        """Return `pattern` formatted with `start`, and with each consecutive number for which that layer exists."""
        return [pattern.format(start), *takewhile(self.has_name, map(pattern.format, count(start + 1)))]

    def _mark_used(self, key: str) -> None:
        self._unused_keys.pop(key, None)

    def read_tensor(self, key: str, *shape: int | None) -> Tensor:
        """Return the tensor as float32. A dimension of None in `shape` matches any size."""
        tensor = self._tensors.get(key)
        if not isinstance(tensor, Tensor):
            raise self.make_error(f"the key {key} is missing")
        shape_matches = tensor.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, tensor.shape, strict=True)
        )
        if not shape_matches or not tensor.numel():
            expected_shape = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.make_error(f"{key} has the shape {list(tensor.shape)}, not [{expected_shape}]")
        if not tensor.isfinite().all():
            raise InputError(
                f"{self.path} contains NaN or infinity in {key}. Its training diverged; use an earlier checkpoint."
            )
        self._mark_used(key)
        return tensor.detach().float()

    def read_scalar(self, key: str) -> Tensor:
        """The stored shape may be [] or [1]."""
        return self.read_tensor(key, *[1] * min(getattr(self._tensors.get(key), "ndim", 0), 1)).reshape(())

    def get_weight_shape(self, layer: str, rank: int) -> tuple[int, ...]:
        return tuple(self.read_tensor(self._get_weight_key(layer), *[None] * rank).shape)

    def _get_weight_key(self, layer: str) -> str:
        has_spectral_norm = any(f"{layer}.weight_{suffix}" in self._tensors for suffix in ("orig", "u"))
        return f"{layer}.weight_orig" if has_spectral_norm else f"{layer}.weight"

    def read_weight(self, layer: str, *shape: int | None) -> Tensor:
        """Return the eval-mode weight: with spectral norm, it is divided by the project's own estimate of that norm.

        The exact norm would give other images, since the network was trained with the estimate.
        """
        weight = self.read_tensor(key := self._get_weight_key(layer), *shape)
        matrix = weight.flatten(1)
        if key.endswith("_orig"):
            u = self.read_tensor(f"{layer}.weight_u", matrix.shape[0])
            v = self.read_tensor(f"{layer}.weight_v", matrix.shape[1])
            return weight / u.dot(matrix @ v)
        if not self._uses_power_iteration:
            return weight
        # The other singular vectors and all singular values are stored only for logging.
        for key in self.list_numbered_layers(layer + ".u{}")[1:] + self.list_numbered_layers(layer + ".sv{}"):
            self._mark_used(key)
        v = functional.normalize(self.read_tensor(f"{layer}.u0", 1, len(matrix)) @ matrix)[0]
        return weight / (matrix @ v).norm()

    def validate_all_keys_used(self) -> None:
        if self._unused_keys:
            raise self.make_error(f"it has unexpected keys: {format_list(self._unused_keys, 4)}")
