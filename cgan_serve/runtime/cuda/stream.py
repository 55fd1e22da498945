"""Memory and copies on a CUDA stream. onnxruntime's own copies use pageable memory and hold the GIL."""

import ctypes
import math
import weakref
from importlib import import_module
from typing import Any

import numpy as np

from cgan_base.dependencies import require_extra
from cgan_base.errors import CganError


class HostStream:
    """The same operations on host memory, so that the GPU executor can be tested without a GPU."""

    def allocate_host(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Return an uninitialized array that `copy` reads and writes at full speed."""
        return np.empty(shape, dtype)

    def copy(self, destination: int, source: int, byte_count: int) -> None:
        """Queue a copy between two host or device addresses."""
        ctypes.memmove(destination, source, byte_count)

    def synchronize(self) -> None:
        """Wait for all queued work."""


class CudaStream(HostStream):
    """A non-blocking stream on the first visible GPU, which waits neither for other workers nor for the caller."""

    def __init__(self) -> None:
        require_extra("gpu", "cuda", "cuda.bindings")
        self._runtime = runtime = import_module("cuda.bindings.runtime")
        self._handle = check_status(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        register_finalizer(self, runtime.cudaStreamDestroy, self._handle)

    def allocate_host(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        address = check_status(self._runtime.cudaMallocHost(byte_count))
        memory = (ctypes.c_byte * byte_count).from_address(address)
        register_finalizer(memory, self._runtime.cudaFreeHost, address)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def copy(self, destination: int, source: int, byte_count: int) -> None:
        kind = self._runtime.cudaMemcpyKind.cudaMemcpyDefault
        check_status(self._runtime.cudaMemcpyAsync(destination, source, byte_count, kind, self._handle))

    def synchronize(self) -> None:
        check_status(self._runtime.cudaStreamSynchronize(self._handle))


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the value of a cuda-bindings call, which gives (status, value) or (status,), or raise its error."""
    if result[0]:
        raise CganError(f"The GPU failed with {result[0].name}.")
    return result[-1]


def register_finalizer(owner: object, release: Any, handle: object) -> None:
    """Call `release(handle)` when `owner` is garbage collected. At exit, CUDA may already have shut down."""
    weakref.finalize(owner, release, handle).atexit = False
