"""Extracts a zip or tar archive of a dataset directory."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from cgan_base.errors import InputError, get_first_line
from cgan_data.images.decoding import SUFFIXES
from cgan_data.structure.file_tree import is_system_file
from cgan_data.structure.file_types import TAR_SUFFIXES

ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
    NotImplementedError,
)

_MAX_EXPANSION_RATIO, _MIN_SIZE_LIMIT = 1000, 2**30


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def extract_archive(path: Path, directory: Path) -> Path:
    """Extract `path` into `directory`, and return the dataset's root: `directory` or a wrapper directory in it."""
    directory.mkdir()
    remaining_bytes = min(
        shutil.disk_usage(directory).free, max(_MAX_EXPANSION_RATIO * path.stat().st_size, _MIN_SIZE_LIMIT)
    )

    def validate_member(name: str, size: int) -> None:
        nonlocal remaining_bytes
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(f"{path} has a member that points outside it: {name!r}.")
        if (remaining_bytes := remaining_bytes - size) < 0:
            raise InputError(
                f"{path} expands to more than {_MAX_EXPANSION_RATIO:,} times its size, "
                "or to more than the free space on the cache's disk."
            )

    def filter_tar_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        validate_member(member.name, member.size)
        try:
            return tarfile.data_filter(member, destination)
        except tarfile.FilterError:
            raise InputError(
                f"{path} has a member that points outside it or is not a regular file: {member.name!r}."
            ) from None

    try:
        if path.suffix.lower() == ".zip":
            with _open_zip(path) as archive:
                for info in archive.infolist():
                    info.filename = info.filename.replace("\\", "/")  # Some Windows tools write backslashes.
                    validate_member(info.filename, info.file_size)
                    archive.extract(info, directory)
        else:
            with tarfile.open(path, "r|*") as tar:
                tar.extractall(directory, filter=filter_tar_member)
    except ARCHIVE_ERRORS as error:
        raise InputError(f"{path} cannot be extracted: {get_first_line(error)}.") from None
    while (
        len(children := [child for child in directory.iterdir() if not is_system_file(child.name)]) == 1
        and children[0].is_dir()
    ):
        grandchildren = [child for child in children[0].iterdir() if not is_system_file(child.name)]
        if grandchildren and all(child.name.lower().endswith(SUFFIXES) for child in grandchildren):
            break  # A directory that contains only images is a class.
        directory = children[0]
    return directory


def _open_zip(path: Path) -> zipfile.ZipFile:
    """macOS writes UTF-8 names without setting the UTF-8 flag. The format's default is code page 437."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)
