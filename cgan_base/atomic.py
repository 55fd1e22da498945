"""Atomic file writes."""

import os
import secrets
from pathlib import Path

from cgan_base.errors import InputError


def _make_temp_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".cgan-{secrets.token_hex(6)}.partial")


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`. On failure, an existing file is unchanged."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give a file name.")
    temp_path = _make_temp_path(path)
    try:
        with temp_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
