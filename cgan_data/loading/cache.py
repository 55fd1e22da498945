"""The disk cache of decoded datasets. An entry is valid until any file of its dataset changes."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cgan_data.loading.preprocess import DecodedDataset, LoadOptions
from cgan_data.structure.file_tree import FileTree, get_cache_directory

_VERSION = 6
_KEY_LENGTH = 32
_SOURCE_FILE, _TEMP_PREFIX = "source.json", "draft-"
_MAX_TEMP_AGE_SECONDS = 24 * 3600


def load_or_decode(tree: FileTree, options: LoadOptions, decode: Callable[[Path], DecodedDataset]) -> DecodedDataset:
    """Return the cache entry for `tree` and `options`. If none is valid, call `decode(directory)` to create it.

    Training asks for a size, and later commands for the resulting shape, so an entry has a key for each.
    """
    root, path = get_cache_directory() / "data", tree.location.resolve()
    data_directory = tree.root.resolve()
    entry = root / _hash_key(path, options)
    stats_hash = _hash_file_stats((f"{data_directory}/{name}" for name in tree.paths), tree.directories)
    for candidate in (entry, *(root.glob("?" * _KEY_LENGTH) if options.shape else ())):
        with suppress(OSError, ValueError):
            source_info = json.loads((candidate / _SOURCE_FILE).read_text())
            if (
                entry.name in (candidate.name, source_info.get("key_by_shape"))
                and source_info["stats_hash"] == stats_hash
                and source_info["external_stats_hash"] == _hash_file_stats(source_info["external_files"])
            ):
                return DecodedDataset.load(candidate)
    with make_temp_directory() as directory:
        temp_directory = Path(directory)
        if temp_directory.parent != root:  # The cache is not writable, so the next run decodes again.
            return decode(temp_directory)
        _evict_entries(root, entry)
        dataset = decode(temp_directory)
        dataset.save(temp_directory)
        source_info = {
            "path": str(path),
            "key_by_shape": _hash_key(path, options.with_shape(dataset.images.shape[1:])),
            "stats_hash": stats_hash,
            "external_files": dataset.external_files,
            "external_stats_hash": _hash_file_stats(dataset.external_files),
        }
        (temp_directory / _SOURCE_FILE).write_text(json.dumps(source_info))
        with suppress(OSError):  # Another process has created the entry.
            temp_directory.rename(entry)
        return dataset


def _hash_key(path: Path, options: LoadOptions) -> str:
    return hashlib.sha256(repr((_VERSION, path, options)).encode()).hexdigest()[:_KEY_LENGTH]


def make_temp_directory() -> tempfile.TemporaryDirectory[str]:
    """Create it in the cache directory if that is writable: the system's temp directory may be small or in memory."""
    try:
        (root := get_cache_directory() / "data").mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=_TEMP_PREFIX, dir=root, ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def _hash_file_stats(files: Iterable[str], directories: Sequence[str] = ()) -> str:
    """Hash names, sizes and timestamps. The ctime is included because copying tools restore the mtime."""
    digest = hashlib.sha256(ascii(directories).encode())
    for file in files:
        digest.update(os.fsencode(file))
        with suppress(OSError):
            stat = os.stat(file)  # noqa: PTH116
            digest.update(b" %d %d %d\n" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest.hexdigest()


def _evict_entries(root: Path, outdated_entry: Path) -> None:
    """Delete `outdated_entry`, the entries of deleted datasets, and temp directories that a killed process left."""
    shutil.rmtree(outdated_entry, ignore_errors=True)
    for entry in root.iterdir():
        with suppress(OSError, ValueError):
            if entry.name.startswith(_TEMP_PREFIX):
                is_stale = all(
                    time.time() - file.stat().st_mtime > _MAX_TEMP_AGE_SECONDS for file in (entry, *entry.iterdir())
                )
            else:
                is_stale = not Path(json.loads((entry / _SOURCE_FILE).read_text())["path"]).exists()
            if is_stale:
                shutil.rmtree(entry)
