"""The operations on one dataset's data files and state files. The package docstring describes the protocol."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cgan_base.errors import CganError
from cgan_serve.generation.manifest import MANIFEST_NAME, Manifest, PartChecksum
from cgan_serve.generation.output.stores import Store
from cgan_serve.generation.spec import GenerationSpec

STATE_FILE_PATTERN = re.compile(r"\.cgan-[0-9a-f]{16}\.(plan|old|hidden|(done|draft|new)-.+)")


def get_state_file_name(spec: GenerationSpec, suffix: str) -> str:
    return f".cgan-{spec.key}.{suffix}"


@dataclass(frozen=True)
class OutputTransaction:
    store: Store
    spec: GenerationSpec
    replaced_specs: tuple[GenerationSpec, ...]
    """The datasets that the commit deletes."""
    is_staged: bool
    """Whether the data files have `new-NUMBER` names until the commit."""

    def get_write_name(self, file_number: int, final_name: str) -> str:
        """Return the name that a data file has before the commit."""
        return get_state_file_name(self.spec, f"new-{file_number}") if self.is_staged else final_name

    def list_name_pairs(self, part: int) -> list[tuple[str, str]]:
        """Return the name before the commit and the final name of each file of `part`."""
        first_number = self.spec.get_part_rows(part).start * self.spec.layout.files_per_image
        numbered_names = enumerate(self.spec.list_part_files(part), first_number)
        return [(self.get_write_name(number, name), name) for number, name in numbered_names]

    def list_write_names(self, part: int) -> list[str]:
        return [write_name for write_name, _ in self.list_name_pairs(part)]

    def make_directories(self) -> None:
        for directory in self.spec.layout.directories:
            self.store.make_directory(directory)

    @contextmanager
    def reserve_temp_name(self) -> Iterator[str]:
        """Yield a name that no other run or thread uses. On exit, delete the file if it still has that name."""
        temp_name = get_state_file_name(self.spec, f"draft-{secrets.token_hex(8)}")
        try:
            yield temp_name
        finally:
            with suppress(OSError):
                self.store.delete(temp_name)

    def write_atomically(self, name: str, content: bytes, max_attempts: int = 20) -> None:
        """Retry if the temporary file disappears: each run that finds the dataset complete deletes all of them."""
        try:
            with self.reserve_temp_name() as temp_name:
                with self.store.create(temp_name) as file:
                    file.write(content)
                self.store.move(temp_name, name)
            self.store.sync([""])
        except FileNotFoundError:
            if max_attempts == 1:
                raise
            self.write_atomically(name, content, max_attempts - 1)

    def compute_checksum(self, names: Iterable[str]) -> PartChecksum:
        digest, size = hashlib.sha256(), 0
        for name in names:
            for block in self.store.read_blocks(name):
                digest.update(block)
                size += len(block)
        return PartChecksum(bytes=size, sha256=digest.hexdigest())

    def write_part_checksum(self, part: int, checksum: PartChecksum) -> None:
        """Mark `part` as finished."""
        self.write_atomically(get_state_file_name(self.spec, f"done-{part}"), json.dumps(checksum.to_dict()).encode())

    def read_part_checksum(self, part: int) -> PartChecksum | None:
        content = self.store.read(get_state_file_name(self.spec, f"done-{part}"))
        return PartChecksum.from_dict(json.loads(content)) if content else None

    def verify_part(self, part: int, checksum: PartChecksum) -> bool:
        """Return whether `part` matches `checksum`. In an object store, compare only the size to avoid a download."""
        # An interrupted swap may have renamed some of the files.
        names = [
            write_name if write_name != final_name and self.store.exists(write_name) else final_name
            for write_name, final_name in self.list_name_pairs(part)
        ]
        if not self.store.is_local:
            return self.store.get_size(names[0]) == checksum.bytes
        with suppress(FileNotFoundError):
            return self.compute_checksum(names) == checksum
        return False

    def discard_part(self, part: int, names: Iterable[str]) -> None:
        """Delete `names` before the checksum of `part`, because a resumed run reuses an archive without a checksum."""
        for name in names:
            self.store.delete(name)
        self.store.delete(get_state_file_name(self.spec, f"done-{part}"))

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, if it exists and belongs to this spec."""
        manifest = Manifest.parse(self.store.read(MANIFEST_NAME), self.store.name)
        return manifest if manifest and manifest.spec == self.spec else None

    def require_started(self) -> None:
        if not self.store.exists(get_state_file_name(self.spec, "plan")):
            raise CganError(
                f"The unfinished dataset in {self.store.name} does not exist: another run replaced it, "
                "or this machine does not share that directory."
            )
