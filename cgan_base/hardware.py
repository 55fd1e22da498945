"""The device and the thread count."""

import os
from contextlib import suppress
from pathlib import Path

from cgan_base.errors import make_unknown_choice_error
from cgan_base.validation import validate_int

MAX_THREADS = 1024
DEVICES = ("auto", "cpu", "cuda")

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_QUOTA_FILE_NAMES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""The files with the quota and its period, in cgroup versions 2 and 1."""


def get_cpu_count() -> int:
    """Return the usable cores, within the CPU affinity and the container's quota, which the runtimes ignore."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _read_cpu_quota() or count)


def _read_cpu_quota() -> int | None:
    """Return the cgroup's CPU quota in cores, rounded up, or None if there is no limit.

    `joblib.cpu_count` reads the same files, but importing joblib takes longer than sampling an image grid.
    """
    for file_names in _QUOTA_FILE_NAMES:
        with suppress(OSError, ValueError):  # ValueError includes version 2's quota "max".
            quota, period = map(int, " ".join((_CGROUP_ROOT / name).read_text() for name in file_names).split())
            if quota > 0 and period > 0:
                return -(-quota // period)
    return None


def resolve_threads(threads: int | None) -> int:
    return get_cpu_count() if threads is None else validate_int("threads", threads, 1, MAX_THREADS)


def validate_device(device: str) -> str:
    if device not in DEVICES:
        raise make_unknown_choice_error("device", device, DEVICES)
    return device
