"""How a model was made. It is an optional entry of the model file, which docs/model-file.md defines."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cgan_serve.model_file.container import ModelFile

ENTRY_KEY = "cgan.provenance"
CGAN_SOURCE, MODULE_SOURCE = "cgan", "module"

_SOURCE_DESCRIPTIONS = {CGAN_SOURCE: "cgan train", MODULE_SOURCE: "PyTorch module"}


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    """An earlier run that the model was fine-tuned from."""

    fingerprint: str | None = None
    weights_sha256: str | None = None
    steps: int | None = None

    def __str__(self) -> str:
        return f"weights {self.weights_sha256 or 'unknown':.12}" + (f" ({self.steps:,} steps)" if self.steps else "")


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """A value that the source does not record is None. No value may contain a path: model files are published."""

    cgan_version: str
    """The release that exported the model."""
    source: str
    """`CGAN_SOURCE`, `MODULE_SOURCE`, or the name of the project whose checkpoint was imported."""
    preset: str | None = None
    seed: int | None = None
    steps: int | None = None
    """The training steps of the last run, without those of its ancestors."""
    progress: float | None = None
    """The fraction of its budget that the run completed."""
    collapsed: bool | None = None
    training_images: int | None = None
    images_per_class: tuple[int, ...] | None = None
    """The number of training images of each label."""
    lineage: tuple[Ancestor, ...] | None = None
    """Oldest first. It is empty if the run started from random weights."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> dict[str, str]:
        """Return the known values as text, by caption. `images_per_class` is omitted: it belongs beside the classes."""
        is_unfinished = self.progress is not None and self.progress < 1
        values = {
            "exported by": f"cgan {self.cgan_version}",
            "source": _SOURCE_DESCRIPTIONS.get(self.source, f"{self.source} checkpoint"),
            "preset": self.preset,
            "seed": None if self.seed is None else str(self.seed),
            "steps": None if self.steps is None else f"{self.steps:,}",
            "unfinished": f"stopped at {(self.progress or 0) * 100 // 1:.0f}% of its budget" if is_unfinished else None,
            "collapsed": "yes: its images are nearly identical" if self.collapsed else None,
            "training images": None if self.training_images is None else f"{self.training_images:,}",
            "fine-tuned from": ", then ".join(map(str, self.lineage)) if self.lineage else None,
        }
        return {caption: text for caption, text in values.items() if text is not None}


def read_provenance(model: ModelFile) -> Provenance | None:
    """Return None if `model` has no provenance. Unknown keys, which a later release may add, are ignored."""

    def parse_entry(values: Any) -> Provenance:
        try:
            provenance = TypeAdapter(Provenance).validate_python(values)
        except ValidationError as error:
            details = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, details['loc'])) or 'its value'}: {details['msg']}") from None
        counts, class_count = provenance.images_per_class, len(model.metadata.classes)
        if counts is not None and len(counts) != class_count:
            raise ValueError(f"images_per_class has {len(counts)} values for {class_count} classes")
        return provenance

    return model.read_entry(ENTRY_KEY, parse_entry)
