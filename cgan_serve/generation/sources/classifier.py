"""An ONNX classifier, such as `cgan eval --save-classifier` writes. It runs on the CPU."""

import hashlib
import json
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.classes import resolve_class_names
from cgan_data.images.transforms import describe_shape
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.runtime.session import open_session

_INPUT, _OUTPUT, _CLASSES_KEY = "image", "probabilities", "cgan.classes"
_BATCH_SIZE = 32
_SUM_TOLERANCE = 0.01


def validate_min_confidence(value: float | None) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= value <= 1:
        raise InputError(f"min_confidence (--min-confidence) must be a probability from 0 to 1, not {value!r}.")
    return float(value)


class Classifier:
    """Classifies the images of the model that `metadata` describes. It is thread-safe and picklable."""

    def __init__(self, name: str, content: bytes, metadata: Metadata) -> None:
        self.name, self._content, self._metadata = name, content, metadata
        self.sha256 = hashlib.sha256(content).hexdigest()
        self._session = open_session(content, name)
        self._validate_signature()
        self._columns = self._match_classes()
        for batch_size in (1, 2):
            self.classify(np.full((batch_size, *metadata.shape), 128, np.uint8))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self._content, self._metadata)

    @classmethod
    def read(cls, path: str | PathLike[str], metadata: Metadata) -> "Classifier":
        if not isinstance(path, str | PathLike) or path == "":
            raise InputError(f"classifier (--classifier) must be the path of an ONNX file, not {path!r:.60}.")
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the classifier {path}: {error.strerror}.") from None
        return cls(str(path), content, metadata)

    def classify(self, pixels: np.ndarray) -> np.ndarray:
        """Return float32 [N, classes] for uint8 [N, H, W, C]. The columns are in the model's label order."""
        probabilities = np.empty((len(pixels), len(self._columns)), np.float32)
        for start in range(0, len(pixels), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            probabilities[rows] = self._run_batch(pixels[rows])[:, self._columns]
        return probabilities

    def _run_batch(self, pixels: np.ndarray) -> np.ndarray:
        try:
            (output,) = self._session.run([_OUTPUT], {_INPUT: np.ascontiguousarray(pixels)})
        except Exception as error:  # The runtime's errors share no other base class.
            raise InputError(
                f"The classifier {self.name} fails on images of shape {list(pixels.shape)}: {get_first_line(error)}"
            ) from None
        if output.shape != (expected_shape := (len(pixels), len(self._columns))):
            raise InputError(
                f"The classifier {self.name} must return one probability per image and class, with the shape "
                f"{list(expected_shape)}, not {list(output.shape)}."
            )
        if not (output.min() >= 0 and np.abs(output.sum(axis=1) - 1).max() <= _SUM_TOLERANCE):
            raise InputError(
                f"The classifier {self.name} must return probabilities that sum to 1, not {output.min():g} to "
                f"{output.max():g}. If those are logits, add a Softmax."
            )
        return output

    def _validate_signature(self) -> None:
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        has_input = [(node.name, node.type) for node in inputs] == [(_INPUT, "tensor(uint8)")]
        if not has_input or (_OUTPUT, "tensor(float)") not in [(node.name, node.type) for node in outputs]:
            raise InputError(
                f"{self.name} is not a classifier with the input {_INPUT} (uint8) and the output {_OUTPUT} (float32). "
                "`cgan eval --save-classifier` writes one."
            )
        shape, expected_shape = tuple(inputs[0].shape[1:]), self._metadata.shape
        if len(shape) == 3 and all(isinstance(size, int) for size in shape) and shape != expected_shape:
            raise InputError(
                f"The classifier {self.name} takes images of shape {list(shape)}, but the model generates "
                f"{list(expected_shape)} ({describe_shape(expected_shape)}). Save one for this model with "
                "`cgan eval --save-classifier`."
            )

    def _match_classes(self) -> list[int]:
        """Return the classifier's output column for each of the model's labels."""
        try:
            names = json.loads(self._session.get_modelmeta().custom_metadata_map[_CLASSES_KEY])
            classes = resolve_class_names(names if isinstance(names, list) else [])
        except (KeyError, ValueError):
            raise InputError(
                f"The classifier {self.name} needs the metadata key {_CLASSES_KEY}, with a JSON list of its distinct "
                "class names in output order."
            ) from None
        if unmatched_names := sorted(set(classes) ^ set(self._metadata.classes)):
            raise InputError(
                f"The classifier {self.name} and the model must have the same classes, but only one has "
                f"{format_list(map(repr, unmatched_names))}."
            )
        column_by_class = {name: column for column, name in enumerate(classes)}
        return [column_by_class[name] for name in self._metadata.classes]
