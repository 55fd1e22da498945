"""Support for `to="torch"`. Only that option needs torch, so torch is imported on demand."""

from importlib import import_module
from typing import Any

from cgan_base.dependencies import require_extra


def import_torch() -> Any:
    require_extra("train", "torch")
    return import_module("torch")


def allocate_gpu_tensor(shape: tuple[int, ...], dtype: str) -> Any:
    torch = import_torch()
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda:0")
    # The caller's stream may still be using this memory for a tensor that was freed.
    torch.cuda.current_stream(tensor.device).synchronize()
    return tensor
