"""Stops glibc from returning a step's memory to the system, which would cause page faults in the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NO_TRIM_OPTIONS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Setting any of these disables glibc's dynamic thresholds, so they are restored to their dynamic maximums.
_DEFAULT_OPTIONS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _NO_TRIM_OPTIONS.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _DEFAULT_OPTIONS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
