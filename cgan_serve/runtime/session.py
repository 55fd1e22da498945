"""Imports onnxruntime and opens all of its sessions."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from typing import Any

from cgan_base.dependencies import require_runtime
from cgan_base.errors import InputError, get_first_line

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def import_onnxruntime() -> Any:
    require_runtime()
    # The runtime reads this on import, and would otherwise send usage data.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


@cache
def get_cuda_unavailable_reason() -> str | None:
    """Return why the CUDA provider cannot be used, or None if it can."""
    onnxruntime = import_onnxruntime()
    if CUDA not in onnxruntime.get_available_providers():
        return "this onnxruntime has no CUDA provider; install cgan's gpu extra instead of cpu"
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 30):  # Before it, Concat reads freed memory.
        return f"onnxruntime-gpu {onnxruntime.__version__} replays CUDA graphs wrongly; install 1.30 or later"
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from their pip packages.
    try:
        onnxruntime.OrtValue.ortvalue_from_shape_and_type([1], "float32", "cuda", 0)
    except Exception:  # The runtime's errors share no other base class, and it has logged the cause.
        return "onnxruntime finds no GPU, driver and CUDA libraries that it can use"
    return None


def open_session(content: bytes, name: str, threads: int = 1, cuda: Mapping[str, str] | None = None) -> Any:
    """Return a CPU session with `threads` intra-op threads, or a CUDA session with the provider options `cuda`."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Idle intra-op threads would keep spinning after a run, on cores that the executor's worker threads need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [CPU] if cuda is None else [(CUDA, dict(cuda))]
    try:
        session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:  # The runtime's errors share no other base class.
        raise InputError(f"onnxruntime {onnxruntime.__version__} cannot load {name}: {get_first_line(error)}") from None
    # If the provider fails to load, the runtime only logs that, and returns a CPU session.
    if cuda is not None and CUDA not in session.get_providers():
        raise InputError("Device cuda cannot be used: onnxruntime cannot load its CUDA provider. Check CUDA and cuDNN.")
    return session
