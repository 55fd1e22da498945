"""Classifies files by name: images, tables, archives, and containers that cgan does not read."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path

from cgan_data.images.decoding import SUFFIXES, UNSUPPORTED_FORMATS

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
TEXT_SUFFIXES = (
    *TABLE_SUFFIXES,
    ".txt",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".md",
    ".html",
    ".py",
    ".ipynb",
    ".log",
    ".pdf",
)
IMAGE_SUFFIXES = (*SUFFIXES, *UNSUPPORTED_FORMATS)

_SAVE_AS_NPZ = "and save it with numpy.savez(path, images=..., labels=...)"
_UNSUPPORTED_CONTAINERS = [
    (
        r"data_batch_\d|test_batch|batches\.meta|train|test",
        "a CIFAR pickle",
        "Unpickling can run code. Download the binary version of CIFAR instead",
    ),
    (r".*\.(pkl|pickle|p)", "a pickle", f"Unpickling can run code. If you trust it, load it yourself {_SAVE_AS_NPZ}"),
    (r".*\.mat", "a MATLAB file", f"Load it with scipy.io.loadmat {_SAVE_AS_NPZ}"),
    (r".*\.(h5|hdf5|hdf)", "an HDF5 file", f"Load it with h5py {_SAVE_AS_NPZ}"),
    (r".*\.npy", "a single NumPy array", f"Load it with numpy.load {_SAVE_AS_NPZ}"),
    (r".*\.(tfrecords?|tfrec)(-.*)?", "a TFRecord file", f"Load it with tf.data {_SAVE_AS_NPZ}"),
    (r".*\.arrow", "an Arrow file", "Load it with the datasets library and call to_parquet"),
    (r".*\.mdb", "an LMDB database", "Export its images to one directory per class"),
    (r".*\.(xlsx?|ods)", "a spreadsheet", "Save it as CSV UTF-8 with the columns file and label"),
    (r".*\.(7z|rar)", "a 7z or RAR archive", "Extract it first"),
]
_IMAGE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF....WEBP|.{128}DICM", re.DOTALL)


def get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def has_image_signature(path: Path) -> bool:
    """Detect an image whose name has no file extension."""
    with suppress(OSError):
        if path.is_file():  # Opening a named pipe would block.
            with path.open("rb") as file:
                return bool(_IMAGE_SIGNATURE.match(file.read(132)))
    return False


def describe_unsupported_container(path: str) -> str | None:
    """Return an error message that names the format of `path` and how to convert it, if it is a known container."""
    name = posixpath.basename(path).lower()
    for pattern, description, instruction in _UNSUPPORTED_CONTAINERS:
        if re.fullmatch(pattern, name):
            return f"{path} is {description}, which cgan does not read. {instruction}."
    return None
