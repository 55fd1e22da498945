"""Selects the device that a model file runs on. An explicit device never falls back to the other one."""

from typing import NamedTuple

from cgan_base.errors import InputError
from cgan_base.hardware import validate_device
from cgan_serve.model_file.container import ModelFile
from cgan_serve.runtime.session import CUDA, get_cuda_unavailable_reason, import_onnxruntime

_REQUIRED_DEVICE_BY_PRECISION = {"fp16": "cuda", "int8": "cpu"}


class DeviceChoice(NamedTuple):
    device: str
    note: str | None
    """A message for the user if another export would run faster."""


def choose_device(requested: str, model: ModelFile) -> DeviceChoice:
    """`auto` selects the GPU if the file was exported for one and one is usable, and otherwise the CPU."""
    target, precision = model.metadata.target, model.metadata.precision
    is_gpu_model = target == "cuda" or _REQUIRED_DEVICE_BY_PRECISION.get(precision) == "cuda"
    prefers_gpu = validate_device(requested) == "cuda" or (requested == "auto" and is_gpu_model)
    cuda_error = get_cuda_unavailable_reason() if prefers_gpu else None
    if cuda_error and requested == "cuda":
        raise InputError(f"Device cuda cannot be used: {cuda_error}.")
    device = "cuda" if prefers_gpu and not cuda_error else "cpu"
    cause = f" ({cuda_error})" if cuda_error else ""
    command = f"cgan export CKPT --target {device}"
    if _REQUIRED_DEVICE_BY_PRECISION.get(precision, device) != device:
        raise InputError(
            f"{model.name} is {precision}, which does not run on the {device} device{cause}. Run: {command}"
        )
    if target in ("cpu", "cuda") and target != device:
        return DeviceChoice(
            device, f"{model.name} is tuned for {target} and runs on {device}{cause}. Faster: {command}"
        )
    if requested == "auto" and device == "cpu" and CUDA in import_onnxruntime().get_available_providers():
        return DeviceChoice(device, f"{model.name} runs on the CPU. For a GPU, run: cgan export CKPT --target cuda")
    return DeviceChoice(device, None)
