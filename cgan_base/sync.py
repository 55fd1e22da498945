"""Flushes files and directory entries to disk."""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence

_MAX_FSYNC_COUNT = 256


def sync_paths(paths: Sequence[str]) -> None:
    """Return once these files and directories, all on one file system, would survive a power failure.

    Each fsync waits for a journal commit. For many paths on Linux, one syncfs of the file system is much faster.
    """
    use_syncfs = sys.platform == "linux" and len(paths) > _MAX_FSYNC_COUNT
    for path in paths[:1] if use_syncfs else paths:
        if sys.platform == "win32" and os.path.isdir(path):  # noqa: PTH112
            continue  # Windows cannot open a directory.
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            _call_syncfs(descriptor) if use_syncfs else os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
                raise
        finally:
            os.close(descriptor)


def _call_syncfs(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
