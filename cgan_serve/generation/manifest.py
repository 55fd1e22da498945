"""manifest.json, which marks a dataset as complete and stores its spec and checksums."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from cgan_base.errors import InputError, get_first_line
from cgan_base.validation import validate_int
from cgan_data.images.transforms import to_pixels
from cgan_serve.generation.output.stores import PathOrUrl, open_store
from cgan_serve.generation.sources.inputs import Inputs, InputsFingerprint, load_inputs
from cgan_serve.generation.sources.rejection import get_noise_indices
from cgan_serve.generation.spec import GenerationSpec
from cgan_serve.model_file.metadata import NOISE_VERSION
from cgan_serve.request import ImageRequest
from cgan_serve.sampler import Model, Sampler

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION = 4

_VERSION_KEY = "cgan_manifest"


@dataclass(frozen=True, kw_only=True)
class PartChecksum:
    """The size and hash of a part's files, concatenated in row order. The field names are stored keys."""

    bytes: int
    sha256: str
    file_crc32: str | None = field(default=None, compare=False, repr=False)
    """For directory output: each file's CRC-32, as little-endian uint32 in base64. None before format 3."""
    redraws: str | None = field(default=None, compare=False, repr=False)
    """With `min_confidence`: each synthetic image's number of rejected draws, as little-endian uint16, zlib, base64."""

    def add_file_checksums(self, checksums: Sequence[int]) -> "PartChecksum":
        return replace(self, file_crc32=b64encode(np.array(checksums, "<u4").tobytes()).decode())

    def decode_file_checksums(self) -> list[int]:
        return np.frombuffer(b64decode(self.file_crc32 or "", validate=True), "<u4").tolist()

    def add_redraw_counts(self, counts: np.ndarray) -> "PartChecksum":
        return replace(self, redraws=b64encode(zlib.compress(counts.astype("<u2").tobytes())).decode())

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "PartChecksum":
        optional_values = {key: values.get(key) for key in ("file_crc32", "redraws")}
        return cls(bytes=values["bytes"], sha256=values["sha256"], **optional_values)


@dataclass(frozen=True)
class Manifest:
    spec: GenerationSpec
    checksums: tuple[PartChecksum, ...] = ()
    """One per part. Empty in the `plan` and `old` state files, which have the same format."""

    @classmethod
    def read(cls, location: PathOrUrl) -> "Manifest":
        """Return the manifest of the complete dataset in the directory or at the URL `location`."""
        store = open_store(location)
        if (manifest := cls.parse(store.read(MANIFEST_NAME), store.name)) is None:
            raise InputError(f"{store.name} has no {MANIFEST_NAME} from cgan, so it is not a complete dataset.")
        return manifest

    @classmethod
    def parse(cls, content: bytes | None, store_name: str) -> "Manifest | None":
        """Return None if `content` is not a cgan manifest. Raise `InputError` if it is a corrupt or newer one."""
        if content is None or f'"{_VERSION_KEY}"'.encode() not in content:
            return None
        try:
            values = json.loads(content)
            if (format_version := values[_VERSION_KEY]) <= FORMAT_VERSION:
                spec = GenerationSpec.from_dict(values)
                checksums = tuple(map(PartChecksum.from_dict, values["checksums"]))
                if len(checksums) != (spec.parts if values["complete"] else 0):
                    raise ValueError("checksums must have one entry per part")
                for part, checksum in enumerate(checksums):
                    file_count = len(spec.get_part_rows(part)) * spec.layout.files_per_image
                    if checksum.file_crc32 is not None and len(checksum.decode_file_checksums()) != file_count:
                        raise ValueError(f"file_crc32 of part {part} must have {file_count:,} entries")
                return cls(spec, checksums)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The manifest in {store_name} is corrupt: {get_first_line(error)}") from None
        raise InputError(
            f"{store_name} has manifest format {format_version}; this cgan reads up to {FORMAT_VERSION}. Upgrade cgan."
        )

    def to_json(self) -> bytes:
        spec = self.spec
        checksums = [
            {"start": spec.get_part_rows(part).start, "stop": spec.get_part_rows(part).stop}
            | spec.layout.get_part_fields(part)
            | checksum.to_dict()
            for part, checksum in enumerate(self.checksums)
        ]
        values = {
            _VERSION_KEY: 4 if spec.extra_fields else spec.layout.manifest_version,
            "synthetic": True,
            "complete": bool(self.checksums),
            "made_by": f"cgan {version('cgan')}",
            "noise_version": NOISE_VERSION,
            **spec.to_dict(),
            **spec.layout.get_manifest_fields(),
            "checksums": checksums,
        }
        return json.dumps(values, indent=1).encode() + b"\n"

    def get_redraw_counts(self, part: int) -> np.ndarray:
        """Return the number of draws that `min_confidence` rejected for each synthetic image of `part`."""
        image_count = len(self.spec.order.get_synthetic_indices(self.spec.get_part_rows(part)))
        if self.spec.min_confidence is None:
            return np.zeros(image_count, np.uint16)
        try:
            content = zlib.decompress(b64decode(self.checksums[part].redraws or "", validate=True))
            return np.frombuffer(content, "<u2").reshape(image_count)
        except (TypeError, ValueError, zlib.error):
            raise InputError(
                f"The manifest is corrupt: redraws of part {part} needs {image_count:,} entries."
            ) from None

    def remake(
        self, model: Model, start: int, count: int = 1, inputs: Inputs | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Regenerate `count` synthetic images from the index `start`. Return uint8 [count, H, W, C] and their labels.

        It needs neither the real images nor the classifier, because the manifest records which draws were accepted.
        A dataset that was generated from `inputs` requires the same ones, and returns each image's input as its label.
        """
        spec, sampler = self.spec, Sampler(model)
        if sampler.model.sha256 != spec.model_sha256:
            raise InputError(
                f"{sampler.model.name} did not generate this dataset. Pass the model with the hash {spec.model_sha256}."
            )
        start = validate_int("start", start, 0, spec.order.synthetic_count - 1)
        array = load_inputs(sampler.metadata, inputs, sampler.executor.threads, progress=False)
        if (
            spec.inputs
            and array is not None
            and InputsFingerprint.from_array(spec.inputs.condition, array) != spec.inputs
        ):
            raise InputError("inputs differs from the inputs that this dataset was generated from.")
        count = validate_int("count", count, 1, spec.order.synthetic_count - start)
        indices, redraw_counts = np.arange(start, start + count), []
        for part in range(spec.parts):
            part_indices = spec.order.get_synthetic_indices(spec.get_part_rows(part))
            if part_indices.start < start + count and start < part_indices.stop:
                offset = start - part_indices.start
                redraw_counts.append(self.get_redraw_counts(part)[max(offset, 0) : offset + count])
        noise_indices = get_noise_indices(indices, np.concatenate(redraw_counts))
        request = ImageRequest(spec.get_conditions(indices, array), noise_indices, spec.seed, spec.truncation)
        return to_pixels(sampler.executor.run_request(request)), request.conditions
