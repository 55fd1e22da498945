"""Backups of files that have a dataset's file names but not the content that `generate` wrote.

A backup is a copy whose name contains its hash, so concurrent and repeated runs cannot overwrite it with other content.
It is a hidden top-level file, because readers would take a directory for a class and an image suffix for data.
"""

import hashlib
import zlib
from contextlib import suppress

from cgan_serve.generation.manifest import PartChecksum
from cgan_serve.generation.output.stores import Store
from cgan_serve.generation.output.transaction import OutputTransaction
from cgan_serve.generation.spec import GenerationSpec

_BACKUP_PREFIX = ".cgan-backup-"


def list_backups(store: Store) -> list[str]:
    return sorted(name for name in store.list_entries() if name.startswith(_BACKUP_PREFIX))


def find_modified_files(
    output: OutputTransaction, spec: GenerationSpec, part: int, checksum: PartChecksum
) -> list[str]:
    """Return the existing files of `spec`'s part that do not match `checksum`.

    Without per-file checksums the modified files cannot be identified, so a mismatch returns all files of the part.
    """
    store, names = output.store, spec.list_part_files(part)
    if checksum.file_crc32:
        return [
            name
            for name, expected in zip(names, checksum.decode_file_checksums(), strict=True)
            if (content := store.read(name)) is not None and zlib.crc32(content) != expected
        ]
    with suppress(FileNotFoundError):
        if output.compute_checksum(names) == checksum:
            return []
    return [name for name in names if store.exists(name)]


def back_up_file(output: OutputTransaction, name: str) -> None:
    """Copy the file `name`, unless it is empty or all zeros, which is what a power failure leaves."""
    store, digest, has_data = output.store, hashlib.sha256(), False
    with output.reserve_temp_name() as temp_name:
        with store.create(temp_name) as backup:
            for block in store.read_blocks(name):
                backup.write(block)
                digest.update(block)
                has_data = has_data or bool(block.strip(b"\0"))
        if has_data:
            store.move(temp_name, f"{_BACKUP_PREFIX}{digest.hexdigest()[:12]}-{name.replace('/', '-')}.bak")
            store.sync([""])
