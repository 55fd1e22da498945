"""Reads the tensors and plain data in a `torch.save` or safetensors file, and runs none of the file's code."""

import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_train.storage.restricted_pickle import (
    MAX_OPCODE_COUNT,
    GlobalName,
    Placeholder,
    RestrictedUnpickler,
    SizeLimitError,
    build_dict,
)

MAX_FILE_BYTES = 16 * 2**30
MAX_PICKLE_BYTES = 256 * 2**20
MAX_NESTING_DEPTH = 64

# Compression, shared storages and zero strides let tensors be larger than their file, up to this bound.
_MAX_EXPANSION_FACTOR, _EXPANSION_ALLOWANCE_BYTES = 16, 64 * 2**20
_CHUNK_BYTES = 2**24
_ZIP_SIGNATURE, _PICKLE_SIGNATURE = b"PK\x03\x04", b"\x80"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
    "QInt8": torch.int8, "QUInt8": torch.uint8, "QInt32": torch.int32, "Untyped": torch.uint8,
}  # fmt: skip
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_FORMAT_ERRORS = (
    zipfile.BadZipFile, zlib.error, struct.error, SafetensorError,
    EOFError, LookupError, OverflowError, RuntimeError, TypeError, ValueError,
)  # fmt: skip


@dataclass(frozen=True)
class TensorFile:
    path: Path
    content: object
    skipped_types: tuple[str, ...]
    """The qualified names of the objects in `content` that were replaced by placeholders."""

    def require_plain_content(self) -> object:
        """Return `content`, or raise InputError if any object in it was skipped."""
        if self.skipped_types:
            raise InputError(
                f"{self.path} contains more than tensors and plain data ({format_list(self.skipped_types, 3)}), "
                "so cgan will not load it."
            )
        return self.content


def read_tensors(path: Path) -> object:
    """Read a file that must contain only tensors and plain data."""
    return read_tensor_file(path).require_plain_content()


def read_tensor_file(path: Path) -> TensorFile:
    """Read safetensors, or either format of `torch.save`. Tensors are on the CPU; other objects are skipped."""
    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    file_bytes = path.stat().st_size
    max_tensor_bytes = min(_MAX_EXPANSION_FACTOR * file_bytes + _EXPANSION_ALLOWANCE_BYTES, MAX_FILE_BYTES)
    try:
        if file_bytes > MAX_FILE_BYTES:
            raise SizeLimitError(f"it has more than {MAX_FILE_BYTES:,} bytes")
        with path.open("rb") as file:
            signature = file.read(9)
            file.seek(0)
            content: object
            if signature[8:] == b"{":
                content = load_file(path)
            elif signature.startswith(_ZIP_SIGNATURE):
                content = _read_zip_format(file, _StorageTable(max_tensor_bytes))
            elif signature.startswith(_PICKLE_SIGNATURE):
                content = _read_legacy_format(file, _StorageTable(max_tensor_bytes))
            else:
                raise ValueError("it is not a PyTorch or safetensors file")
        return TensorFile(path, content, _inspect_content(content, max_tensor_bytes))
    except SizeLimitError as error:
        raise InputError(f"{path} is too large to read: {error}. Save only the generator's state_dict().") from None
    except _FORMAT_ERRORS as error:
        reason = get_first_line(error)[:200].replace("Bad CRC-32", "wrong checksum")
        raise InputError(f"{path} is corrupt or is not a checkpoint: {reason}.") from None


class _StorageTable:
    """Allocates each storage that a pickle refers to. The file's reader fills them afterwards."""

    def __init__(self, max_bytes: int) -> None:
        self.storages: dict[str, Tensor] = {}
        self._max_bytes, self._allocated_bytes = max_bytes, 0

    def load_persistent(self, persistent_id: Any) -> object:
        if not isinstance(persistent_id, tuple) or persistent_id[0] not in ("module", "storage"):
            raise ValueError("a persistent id is not a storage")
        if persistent_id[0] == "module":  # The legacy format stores a module's class with its source code.
            return persistent_id[1]
        _, storage_type, key, _device, element_count, view = (*persistent_id[:6], None)[:6]
        if not (isinstance(storage_type, GlobalName) and isinstance(key, str) and isinstance(element_count, int)):
            raise ValueError("a storage's type, key or size is invalid")
        if key not in self.storages:
            dtype = _STORAGE_DTYPES[storage_type.name.rpartition(".")[2].removesuffix("Storage")]
            self._allocated_bytes += element_count * dtype.itemsize
            _validate_tensor_bytes(self._allocated_bytes, self._max_bytes)
            self.storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        return self.storages[key] if view is None else self.storages[key].narrow(0, view[1], view[2])

    def create_unpickler(self) -> RestrictedUnpickler:
        def rebuild_subclass(function: object, _type: object, arguments: tuple[Any, ...], _state: object) -> object:
            return unpickler.call(function, arguments)

        allow_list: dict[str, Callable[..., object]] = {
            "collections.OrderedDict": build_dict,
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": rebuild_subclass,
        }
        unpickler = RestrictedUnpickler(allow_list, self.load_persistent)
        return unpickler


def _rebuild_tensor(storage: object, offset: int, shape: Any, strides: Any, *options: object) -> object:
    """`options` are requires_grad, the backward hooks and, if present, a dtype and the conjugate and negative bits."""
    if not isinstance(storage, Tensor) or not isinstance(offset, int):
        raise ValueError("a tensor's storage or offset is invalid")
    for option in options[2:]:
        if isinstance(option, GlobalName):
            storage = storage.view(_DTYPES[option.name])
        elif option:
            return Placeholder("torch.Tensor with a conjugate or negative bit")
    # as_strided raises if the tensor extends beyond the storage.
    return storage.as_strided(shape, strides, storage.storage_offset() + offset).detach()


def _fill_storage(storage: Tensor, stream: IO[bytes]) -> None:
    buffer = storage.view(torch.uint8).numpy().data
    for start in range(0, len(buffer), _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if len(data := stream.read(len(chunk))) != len(chunk):
            raise ValueError("a tensor's data is truncated")
        chunk[:] = data


def _read_zip_format(file: IO[bytes], table: _StorageTable) -> object:
    """The format since torch 1.6: NAME/data.pkl, and NAME/data/KEY for each storage. zipfile verifies the CRCs."""
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        root = next((name.removesuffix("data.pkl") for name in names if name.partition("/")[2] == "data.pkl"), None)
        if root is None:
            raise ValueError("it is a zip archive that torch.save did not write")
        for member in archive.infolist():
            # zipfile decompresses other methods without a bound on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
                raise ValueError(f"the zip entry {member.filename} has an unsupported compression method or offset")
        if f"{root}byteorder" in names:
            with archive.open(f"{root}byteorder") as stream:
                if stream.read(7) != b"little":
                    raise ValueError("its tensors are not little-endian")
        with archive.open(f"{root}data.pkl") as stream:
            (content,), _ = _read_pickles(stream, table, 1)
        for key, storage in table.storages.items():
            with archive.open(f"{root}data/{key}") as stream:
                _fill_storage(storage, stream)
                if stream.read(1):
                    raise ValueError(f"storage {key} has more data than its declared size")
    return content


def _read_legacy_format(file: IO[bytes], table: _StorageTable) -> object:
    """The format before torch 1.6: five pickles, then each storage's element count and data."""
    if _LEGACY_MAGIC_NUMBER.to_bytes(10, "little") not in file.read(32):
        raise ValueError("it is a pickle that torch.save did not write")
    file.seek(0)
    (_magic_number, _version, _system, content, keys), data_offset = _read_pickles(file, table, 5)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("its list of storages is invalid")
    if sorted(keys) != sorted(table.storages):
        raise ValueError("its list of storages does not match its tensors")
    file.seek(data_offset)
    for key in keys:
        if struct.unpack("<q", file.read(8))[0] != table.storages[key].numel():
            raise ValueError(f"storage {key} does not have its declared size")
        _fill_storage(table.storages[key], file)
    return content


def _read_pickles(stream: IO[bytes], table: _StorageTable, count: int) -> tuple[list[Any], int]:
    """Return `count` consecutive pickles' values, and the offset of their end."""
    buffer, unpickler = BytesIO(stream.read(MAX_PICKLE_BYTES)), table.create_unpickler()
    try:
        return [unpickler.load(buffer) for _ in range(count)], buffer.tell()
    except ValueError:
        if buffer.tell() == MAX_PICKLE_BYTES:
            raise SizeLimitError(f"its pickle has more than {MAX_PICKLE_BYTES:,} bytes") from None
        raise


def _validate_tensor_bytes(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise SizeLimitError(f"its tensors need more than {max_bytes:,} bytes, the limit for a file of this size")


def _inspect_content(content: object, max_tensor_bytes: int) -> tuple[str, ...]:
    """Return the skipped types. Bound `content` with every shared reference expanded, so that callers can walk it."""
    skipped_types: dict[str, None] = {}
    values, value_count, tensor_bytes = [content], 0, 0
    for _ in range(MAX_NESTING_DEPTH):
        children: list[object] = []
        for value in values:
            if isinstance(value, GlobalName | Placeholder):
                skipped_types[value.name] = None
            if isinstance(value, Tensor):
                tensor_bytes += value.numel() * value.element_size()
                _validate_tensor_bytes(tensor_bytes, max_tensor_bytes)
            elif isinstance(value, dict | list | tuple):
                if (value_count := value_count + len(value)) > MAX_OPCODE_COUNT:
                    raise SizeLimitError(f"it contains more than {MAX_OPCODE_COUNT:,} values")
                children.extend(value.values() if isinstance(value, dict) else value)
        if not (values := children):
            return tuple(skipped_types)
    raise SizeLimitError(f"its containers are cyclic or nested more than {MAX_NESTING_DEPTH} levels deep")
