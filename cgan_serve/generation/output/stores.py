"""Storage backends: a local directory, or an object store through pyarrow. Names are relative paths with slashes."""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BufferedIOBase, FileIO
from pathlib import Path
from urllib.parse import urlsplit

from cgan_base.errors import InputError, get_first_line
from cgan_base.sync import sync_paths

PathOrUrl = str | os.PathLike[str]

_BUFFER_BYTES = 2**16
_READ_BYTES = 2**20
_MAX_COPY_BYTES = 5 * 2**30  # The limit of S3's CopyObject, which pyarrow's move calls.


class Store(ABC):
    name: str
    """The location for messages, without the credentials that a URL may contain."""
    is_local: bool

    @abstractmethod
    def list_entries(self, directory: str = "") -> list[str]:
        """Return the names directly in `directory`, or an empty list if it does not exist."""

    @abstractmethod
    def get_size(self, name: str) -> int | None:
        """Return the size in bytes, or None if `name` does not exist."""

    @abstractmethod
    def open(self, name: str) -> BufferedIOBase: ...

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BufferedIOBase]:
        """Open a file for writing. Other processes may see partial content, so `name` should be temporary."""

    @abstractmethod
    def move(self, name: str, target: str) -> None:
        """Replace `target` atomically. Raise `FileNotFoundError` if `name` does not exist."""

    @abstractmethod
    def sync(self, names: Sequence[str]) -> None:
        """Flush these files and directories to disk. The root directory's name is the empty string."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete the file `name` if it exists."""

    @abstractmethod
    def make_directory(self, directory: str) -> None: ...

    @abstractmethod
    def delete_directory(self, directory: str) -> None:
        """Delete `directory` if it is empty."""

    def exists(self, name: str) -> bool:
        return self.get_size(name) is not None

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, IsADirectoryError), self.open(name) as file:
            return file.read()
        return None

    def read_blocks(self, name: str) -> Iterator[bytes]:
        with self.open(name) as file:
            while block := file.read(_READ_BYTES):
                yield block


def open_store(location: PathOrUrl) -> Store:
    if not isinstance(location, str | os.PathLike) or location == "":
        raise InputError("The output path is empty." if location == "" else f"{location!r} is not a path or a URL.")
    if not isinstance(location, str) or "://" not in location:
        return LocalStore(Path(location))
    if not location.startswith("file://"):
        return ObjectStore(location)
    from urllib.request import url2pathname  # Imported late, because it loads ssl and email.

    return LocalStore(Path(url2pathname(urlsplit(location).path)))


class LocalStore(Store):
    """Paths are concatenated strings: the methods run per image, and pathlib would cost as much as the system calls."""

    is_local = True

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} already exists and is not a directory. Choose another output path.")
        self.name, self._root = str(path), f"{path.absolute()}/"

    def list_entries(self, directory: str = "") -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self._root + directory)
        return []

    def get_size(self, name: str) -> int | None:
        try:
            return os.lstat(self._root + name).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, name: str) -> BufferedIOBase:
        return open(self._root + name, "rb")

    @contextmanager
    def create(self, name: str) -> Iterator[BufferedIOBase]:
        with open(self._root + name, "wb", _BUFFER_BYTES) as file:
            assert isinstance(file, BufferedIOBase)
            yield file
            file.flush()
            os.fsync(file.fileno())

    def write_if_absent(self, name: str, content: bytes, temp_name: str) -> bytes:
        """Write `name` through `temp_name` without fsync, unless it exists and is not empty. Return its content."""
        if os.access(self._root + name, os.F_OK) and (existing_content := self.read(name)):
            return existing_content
        with FileIO(self._root + temp_name, "w") as file:
            offset = 0
            while offset < len(content):
                offset += file.write(content[offset:])
        self.move(temp_name, name)
        return content

    def move(self, name: str, target: str) -> None:
        os.replace(self._root + name, self._root + target)

    def sync(self, names: Sequence[str]) -> None:
        sync_paths([self._root + name for name in names])

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._root + name)

    def make_directory(self, directory: str) -> None:
        os.makedirs(self._root + directory, exist_ok=True)

    def delete_directory(self, directory: str) -> None:
        with suppress(OSError):
            os.rmdir(self._root + directory)


class ObjectStore(Store):
    is_local = False

    def __init__(self, url: str) -> None:
        from pyarrow import fs

        scheme, _, rest = url.partition("://")
        self.name = f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"
        try:
            self._filesystem, root = fs.FileSystem.from_uri(url)
        except (ValueError, ImportError, NotImplementedError) as error:
            # pyarrow's message may quote the URL.
            raise InputError(f"Cannot use {self.name}: {get_first_line(error).replace(url, self.name)}") from None
        self._root = root.rstrip("/") + "/"

    def list_entries(self, directory: str = "") -> list[str]:
        from pyarrow import fs

        selector = fs.FileSelector((self._root + directory).rstrip("/"), allow_not_found=True)
        return [info.base_name for info in self._filesystem.get_file_info(selector)]

    def get_size(self, name: str) -> int | None:
        from pyarrow import fs

        info = self._filesystem.get_file_info(self._root + name)
        return None if info.type == fs.FileType.NotFound else info.size or 0

    def open(self, name: str) -> BufferedIOBase:
        return self._filesystem.open_input_stream(self._root + name, compression=None)

    def create(self, name: str) -> AbstractContextManager[BufferedIOBase]:
        return self._filesystem.open_output_stream(self._root + name, compression=None)

    def move(self, name: str, target: str) -> None:
        try:
            if (self.get_size(name) or 0) <= _MAX_COPY_BYTES:
                return self._filesystem.move(self._root + name, self._root + target)
            self._copy_by_upload(name, target)
        except OSError as error:
            # pyarrow raises a plain OSError for a missing source.
            if not self.exists(name):
                raise FileNotFoundError(f"{self.name}/{name} does not exist") from error
            raise
        self.delete(name)

    def _copy_by_upload(self, name: str, target: str) -> None:
        """Download `name` into a multipart upload. `target` changes only when the upload is completed by `close`."""
        upload = self._filesystem.open_output_stream(self._root + target, compression=None)
        try:
            for block in self.read_blocks(name):
                upload.write(block)
        except BaseException:
            # pyarrow cannot abort an upload, and its destructor would publish the truncated object. Leak it instead.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(upload))
            raise
        upload.close()

    def sync(self, names: Sequence[str]) -> None:
        """An object is durable once its upload has returned."""

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._root + name)

    def make_directory(self, directory: str) -> None:
        self._filesystem.create_dir((self._root + directory).rstrip("/"))

    def delete_directory(self, directory: str) -> None:
        """Do nothing: pyarrow deletes only recursively, which could remove a file that another run has just added."""
