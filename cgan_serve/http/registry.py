"""The models being served: their names, and reloading them when their files change."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from starlette.exceptions import HTTPException

from cgan_base.errors import CganError, InputError, get_first_line, make_unknown_choice_error
from cgan_data.classes import make_directory_names
from cgan_data.conditions import Condition
from cgan_serve.benchmark import bind_dummy_conditions
from cgan_serve.http.metrics import Metrics
from cgan_serve.model_file.container import DEMO, ModelFile
from cgan_serve.model_file.hub import is_hub_url
from cgan_serve.sampler import Sampler

_POLL_INTERVAL_SECONDS = 0.5

_logger = logging.getLogger(__name__)

FileSignature = tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """One version of a model. A request keeps the version that it started with."""

    name: str
    sampler: Sampler

    @cached_property
    def class_directory_names(self) -> list[str]:
        return make_directory_names(self.sampler.metadata.classes)


def parse_model_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Map each `[NAME=]MODEL` argument's name to its path. An existing file, even `epoch=3.onnx`, is never split."""
    paths: dict[str, str] = {}
    for argument in arguments:
        name, separator, path = argument.partition("=")
        if not separator or "/" in name or Path(argument).exists():
            name, path = Path(argument).stem, argument
        if path and (name in ("", ".", "..") or not name.isprintable()):
            raise InputError(f"{name!r} cannot name a model in a URL. Choose another name, as NAME={path}")
        if name in paths:
            raise InputError(f"{paths[name]} and {path} would both be named {name!r}. Name one, as NAME={path}")
        paths[name] = path
    return paths


class ModelRegistry:
    def __init__(self, paths: dict[str, str], device: str, threads: int, metrics: Metrics) -> None:
        self._paths, self._device, self._threads, self._metrics = paths, device, threads, metrics
        # Read before the files are loaded, so that a replacement during loading is detected.
        self._attempted_signatures = {
            name: _read_file_signature(path) for name, path in paths.items() if path != DEMO and not is_hub_url(path)
        }
        self.models: dict[str, LoadedModel] = {}
        for name, path in paths.items():
            self._load_model(name, ModelFile.read(path))
            metrics.stale.labels(name).set(0)
            for result in ("loaded", "refused"):
                metrics.reloads.labels(name, result)

    def get_model(self, name: str) -> LoadedModel:
        if name not in self.models:
            raise HTTPException(404, str(make_unknown_choice_error("model", name, self.models)))
        return self.models[name]

    def watch_files(self, stop_requested: threading.Event) -> None:
        """Reload each changed file once it has been stable for one poll interval, so that a copy can finish."""
        previous_signatures = dict(self._attempted_signatures)
        while not stop_requested.wait(_POLL_INTERVAL_SECONDS):
            for name, attempted_signature in self._attempted_signatures.items():
                signature = _read_file_signature(self._paths[name])
                if signature == previous_signatures[name] and signature != attempted_signature:
                    self._attempted_signatures[name] = signature
                    self._reload_model(name)
                previous_signatures[name] = signature

    def _reload_model(self, name: str) -> None:
        old = self.models[name].sampler.model
        try:
            new = ModelFile.read(self._paths[name])
            if new.sha256 != old.sha256:
                _require_same_labels(old, new)
                _require_same_tensors(old, new)
                self._load_model(name, new)
                self._metrics.model_info.remove(name, old.sha256)
                self._metrics.reloads.labels(name, "loaded").inc()
                _logger.info("Model %r is now %s.", name, new.sha256)
            self._metrics.stale.labels(name).set(0)
        except Exception as error:  # After any error, the old model keeps serving and polling continues.
            reason = str(error) if isinstance(error, CganError) else get_first_line(error)
            _logger.error("Model %r was not reloaded and stays at %s: %s", name, old.sha256, reason)
            self._metrics.reloads.labels(name, "refused").inc()
            self._metrics.stale.labels(name).set(1)

    def _load_model(self, name: str, model: ModelFile) -> None:
        sampler = Sampler(model, self._device, self._threads)
        if sampler.note:
            _logger.warning("%s", sampler.note)
        bind_dummy_conditions(sampler, 1)(seed=0)  # Loading warmed up full batches. This warms up single images.
        self.models[name] = LoadedModel(name, sampler)
        self._metrics.model_info.labels(name, model.sha256).set(1)


def _read_file_signature(path: str) -> FileSignature:
    """The result changes when the file changes, or when a symbolic link in `path` gets another target."""
    try:
        stat = Path(path).stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _get_condition_signature(condition: Condition | None) -> object:
    return condition and (condition.name, condition.shape, condition.values, condition.columns)


def _require_same_tensors(old: ModelFile, new: ModelFile) -> None:
    """Clients allocate buffers from the metadata that they have read, so no tensor's dtype or shape may change."""
    old_specs = {spec.name: spec for spec in (*old.metadata.inputs, old.metadata.output)}
    for spec in (new.metadata.output, *new.metadata.inputs):
        if spec != (old_spec := old_specs[spec.name]):
            raise InputError(
                f"{new.name} changes the tensor {spec.name} from {old_spec.dtype} {list(old_spec.shape)} to "
                f"{spec.dtype} {list(spec.shape)}. Restart the server to accept it."
            )


def _require_same_labels(old: ModelFile, new: ModelFile) -> None:
    """Clients store labels, so a replacement must keep the condition and may only append classes."""
    classes = new.metadata.classes
    if _get_condition_signature(old.metadata.condition) != _get_condition_signature(new.metadata.condition):
        raise InputError(f"{new.name} takes other inputs than the model it replaces. Restart the server to accept it.")
    for label, name in enumerate(old.metadata.classes):
        if label >= len(classes) or classes[label] != name:
            new_name = repr(classes[label]) if label < len(classes) else "missing"
            raise InputError(
                f"{new.name} renumbers the classes: label {label} was {name!r} and is {new_name}. "
                "Restart the server to accept it."
            )
