"""Reads and writes a model file's metadata and checksum, without onnxruntime or a protobuf parser.

The file ends with two ONNX metadata entries: cgan's metadata as JSON, then a SHA-256 of every byte before
the hash itself. Protobuf stores strings verbatim, so both can be read directly from the end. Optional
entries come before them, each as a JSON object whose only key is the entry's key.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from cgan_base.errors import InputError, get_first_line
from cgan_serve.model_file.hub import download_model, is_hub_url
from cgan_serve.model_file.metadata import FORMAT_VERSION, Metadata
from cgan_serve.model_file.metadata_validation import parse_metadata

Entry = TypeVar("Entry")
ModelSource = str | PathLike[str] | bytes | bytearray | memoryview

DEMO = "demo"
MAX_BYTES = 2**31 - 1
"""Protobuf's limit."""

_BYTES_NAME = "<model bytes>"
_DEMO_PATH = Path(__file__).parents[1] / "models" / "fashion-mnist.onnx"
_JSON_START = b'{"format_version":'
_HASH_LENGTH = 64
_RUNTIME_DTYPES = {"tensor(float)": "float32", "tensor(uint8)": "uint8", "tensor(int64)": "int64"}


def _encode_field(number: int, content: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    header, length = bytearray([number << 3 | 2]), len(content)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content


def _encode_metadata_entry(key: bytes, value: bytes) -> bytes:
    """Encode one of ModelProto's `metadata_props`, which is its field 14."""
    return _encode_field(14, _encode_field(1, key) + _encode_field(2, value))


_HASH_HEADER = _encode_metadata_entry(b"cgan.sha256", bytes(_HASH_LENGTH))[:-_HASH_LENGTH]


def _encode_trailer(metadata: Metadata) -> bytes:
    """Return the bytes between the ONNX model and the hash."""
    return _encode_metadata_entry(b"cgan", json.dumps(metadata.to_dict()).encode()) + _HASH_HEADER


@dataclass(frozen=True)
class ModelFile:
    name: str
    """The name that messages use."""
    content: bytes = field(repr=False)
    metadata: Metadata

    @property
    def sha256(self) -> str:
        return self.content[-_HASH_LENGTH:].decode()

    def may_use(self, operator: str) -> bool:
        """Search for a node's `op_type`, which is field 4. Weights with the same bytes give a false positive."""
        return _encode_field(4, operator.encode()) in self.content

    def validate_signature(self, session: Any) -> None:
        """Raise InputError unless the onnxruntime `session` has the inputs and output that the metadata declares."""
        specs = (*self.metadata.inputs, self.metadata.output)
        declared = [f"{spec.name} {spec.dtype} {list(spec.shape)}" for spec in specs]
        actual = [
            f"{node.name} {_RUNTIME_DTYPES.get(node.type, node.type)} {node.shape[1:]}"
            for node in (*session.get_inputs(), *session.get_outputs())
        ]
        if declared != actual:
            raise InputError(
                f"{self.name} has invalid metadata: it declares {', '.join(declared)}, "
                f"but the graph has {', '.join(actual)}. Export it again."
            )

    def read_entry(self, key: str, parse: Callable[[Any], Entry]) -> Entry | None:
        """Return `parse` of the JSON value of the optional entry `key`, or None if the file has no such entry."""
        start = self.content.rfind(f'{{"{key}":'.encode())
        if start < 0:
            return None
        try:
            return parse(json.JSONDecoder().raw_decode(self.content[start:].decode("latin-1"))[0][key])
        except (IndexError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name} has an invalid {key} entry: {get_first_line(error)}. Export it again."
            ) from None

    def add_entry(self, key: str, value: Any) -> "ModelFile":
        """Return a copy with the optional entry `key`. The bytes of the ONNX model keep their offsets."""
        onnx_model = self.content[: -len(_encode_trailer(self.metadata)) - _HASH_LENGTH]
        entry = _encode_metadata_entry(key.encode(), json.dumps({key: value}, separators=(",", ":")).encode())
        return self.from_onnx(self.name, onnx_model + entry, self.metadata)

    @classmethod
    def from_onnx(cls, name: str, onnx_model: bytes, metadata: Metadata) -> "ModelFile":
        """Append the metadata and the checksum to a serialized ONNX model."""
        body = onnx_model + _encode_trailer(metadata)
        return cls(name, body + hashlib.sha256(body).hexdigest().encode(), metadata)

    @classmethod
    def read(cls, model: ModelSource) -> "ModelFile":
        """Open a path, the content of a file, hf://OWNER/REPO/FILE, or the bundled model for the string "demo"."""
        if isinstance(model, bytes | bytearray | memoryview):
            _validate_size(_BYTES_NAME, memoryview(model).nbytes)
            name, content = _BYTES_NAME, bytes(model)
        elif isinstance(model, str | PathLike) and model != "":
            name = str(model)
            path = download_model(name) if is_hub_url(model) else _DEMO_PATH if model == DEMO else Path(model)
            content = _read_content(name, path)
        else:
            raise InputError(f"The model must be a path, bytes, hf://OWNER/REPO/FILE or {DEMO!r}, not {model!r:.100}.")
        return cls(name, content, _read_metadata(name, content))


def _validate_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{name} is not a cgan model: it is larger than 2 GiB.")


def _read_content(name: str, path: Path) -> bytes:
    try:
        _validate_size(name, path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {name:.1000}: {error.strerror}.") from None


def _read_metadata(name: str, content: bytes) -> Metadata:
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{name} is not a model file. If it is a checkpoint, run: cgan export {name}")
    end = len(content) - _HASH_LENGTH - len(_HASH_HEADER)
    start = content.rfind(_JSON_START)
    if start < 0:
        raise InputError(f"{name} is not a cgan model, or is truncated. `cgan export` writes model files.")
    if hashlib.sha256(memoryview(content)[:-_HASH_LENGTH]).hexdigest().encode() != content[-_HASH_LENGTH:]:
        raise InputError(f"{name} is corrupt or was edited: its checksum is wrong. Copy or export it again.")
    try:
        values = json.loads(content[start:end])
        if not isinstance(version := values["format_version"], int) or version <= FORMAT_VERSION:
            return parse_metadata(values)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} has invalid metadata: {get_first_line(error)}.") from None
    raise InputError(f"{name} has model format {version}; this cgan reads up to {FORMAT_VERSION}. Upgrade cgan.")
