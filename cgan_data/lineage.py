"""The runs that a model was fine-tuned from, and the images that they trained on."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cgan_base.errors import InputError, get_first_line

_HASH_DTYPE = "<u8"


@dataclass(frozen=True, kw_only=True, eq=False)
class Lineage:
    """The default is the lineage of a run that started from random weights."""

    ancestors: tuple[dict[str, Any], ...] = ()
    """The `fingerprint`, `weights_sha256` and `steps` of each earlier run, oldest first."""
    ancestor_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """uint64 content hashes of the images that an ancestor trained on and the last run did not."""
    is_complete: bool = True
    """False if an ancestor did not record its training images, so that `ancestor_hashes` may lack some."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "ancestors": list(self.ancestors),
            "ancestor_hashes": b64encode(self.ancestor_hashes.astype(_HASH_DTYPE).tobytes()).decode(),
            "is_complete": self.is_complete,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Lineage":
        """Raise KeyError, TypeError or ValueError if `values` is malformed."""
        return cls(
            ancestors=tuple(map(dict, values["ancestors"])),
            ancestor_hashes=np.frombuffer(b64decode(values["ancestor_hashes"], validate=True), _HASH_DTYPE),
            is_complete=values["is_complete"] is True,
        )

    @classmethod
    def from_model_metadata(cls, values: Mapping[str, Any] | None) -> "Lineage":
        try:
            return cls() if values is None else cls.from_dict(values)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The model's lineage is invalid ({get_first_line(error)}). Export it again.") from None

    def get_unverified_reason(self, model_fingerprint: str | None, *data_fingerprints: str) -> str | None:
        """Return why the model may have seen held-out images of data that has any of `data_fingerprints`, or None."""
        if not model_fingerprint:
            return "does not record its training images"
        if model_fingerprint not in data_fingerprints:
            return "was trained on other images or another split"
        if not self.is_complete:
            return "was fine-tuned from a checkpoint that does not record its training images (format 4 or older)"
        return None
