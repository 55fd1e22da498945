"""Determines from a module's behavior the order and format of its z and label arguments."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from cgan_base.errors import InputError
from cgan_serve.model_file.metadata import Noise
from cgan_serve.model_file.noise import NoiseRange
from cgan_train.networks.layers.one_hot import OneHot

ARGUMENT_CHOICES = ("z,index", "z,one-hot", "index,z", "one-hot,z")
"""The values of `--arguments`."""

_Z_FORMATS: dict[str, Callable[[Tensor], Tensor]] = {
    "[N, D]": lambda z: z,
    "[N, D, 1, 1]": lambda z: z[..., None, None],
}
_LABEL_FORMATS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "indices [N]": lambda label, class_count: label,
    "indices [N, 1]": lambda label, class_count: label[:, None],
    "one-hot [N, K]": lambda label, class_count: OneHot(class_count)(label),
    "one-hot [N, K, 1, 1]": lambda label, class_count: OneHot(class_count)(label)[..., None, None],
}
_Z_NAME = re.compile(r"(^|_)(zs?|noises?|latents?)(_|\d|$)", re.IGNORECASE)
_LABEL_NAME = re.compile(r"label|class|cond|hot|categ|target|attr|(^|_)(y|ys|c|cls|lbl)(_|\d|$)", re.IGNORECASE)
_MAX_PROBE_CLASS_COUNT, _PROBE_Z_COUNT = 6, 4
_RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class InputFormat:
    z: str = "[N, D]"
    label: str = "indices [N]"
    is_label_first: bool = False

    @property
    def arguments(self) -> str:
        """The matching value of `--arguments`."""
        label = "index" if self.label.startswith("indices") else "one-hot"
        return f"{label},z" if self.is_label_first else f"z,{label}"

    def __str__(self) -> str:
        z, label = f"z as {self.z}", f"labels as {self.label}"
        return f"{label} and then {z}" if self.is_label_first else f"{z} and {label}"


class InputAdapter(nn.Module):
    """Takes z [N, D] and label [N], and passes them to `generator` in its own format."""

    def __init__(self, generator: nn.Module, class_count: int, input_format: InputFormat) -> None:
        super().__init__()
        self.generator, self.class_count, self.input_format = generator, class_count, input_format

    def convert_inputs(self, z: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        # The generator may modify its arguments in place.
        z = _Z_FORMATS[self.input_format.z](z.clone())
        label = _LABEL_FORMATS[self.input_format.label](label.clone(), self.class_count)
        return (label, z) if self.input_format.is_label_first else (z, label)

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        return self.generator(*self.convert_inputs(z, label))


class Probe:
    """A batch that combines each of several z with each of several labels, the first and the last included."""

    def __init__(self, z_dim: int, class_count: int, noise: Noise) -> None:
        self.class_count = class_count
        self.labels = torch.linspace(0, class_count - 1, min(class_count, _MAX_PROBE_CLASS_COUNT)).round().long()
        # A batch size that equals another dimension would let a wrong format broadcast.
        z_count = _PROBE_Z_COUNT
        while z_count * len(self.labels) in (z_dim, class_count):
            z_count += 1
        z = torch.from_numpy(noise.generate_z([NoiseRange(0, 0, z_count, None)], z_dim))
        self.inputs = z.repeat(len(self.labels), 1), self.labels.repeat_interleave(z_count)

    @torch.no_grad()
    def run(self, generator: nn.Module) -> Tensor | None:
        """Return the images as [label, z, C, H, W], or None if `generator` does not return a batch of images."""
        try:
            images = generator(*self.inputs)
        except Exception:  # The caller's code may raise anything.
            return None
        is_batch = isinstance(images, Tensor) and images.ndim == 4 and len(images) == len(self.inputs[0])
        return images.float().unflatten(0, (len(self.labels), -1)) if is_batch and images.numel() else None

    def find_equal_labels(self, images: Tensor) -> list[tuple[int, int]]:
        """Return the pairs of labels whose images are equal for every z."""
        labels = self.labels.tolist()
        return [(labels[i], labels[j]) for j in range(len(labels)) for i in range(j) if _is_close(images[i], images[j])]


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= _RELATIVE_TOLERANCE * first.abs().max())


def _ignores_z(images: Tensor) -> bool:
    return _is_close(images, images[:, :1].expand_as(images))


def detect_input_format(generator: nn.Module, names: list[str], probe: Probe, arguments: str | None) -> InputFormat:
    """Return the format in which `generator` responds to z and distinguishes the most labels.

    `names` are the parameters of its `forward`. They decide the order where both orders run, as they do in a module
    that concatenates z and a one-hot label. If no format runs, the first is returned, and verification reports its
    error. Formats that are equally good but give different images raise InputError.
    """
    formats = [InputFormat(z, label, order) for order, label, z in product((False, True), _LABEL_FORMATS, _Z_FORMATS)]
    if arguments:
        groups = [[candidate for candidate in formats if candidate.arguments == arguments]]
    else:
        groups = [
            [candidate for candidate in formats if candidate.is_label_first in orders] for orders in _rank_orders(names)
        ]
    for group in groups:
        outputs = {candidate: probe.run(InputAdapter(generator, probe.class_count, candidate)) for candidate in group}
        if valid_outputs := {candidate: images for candidate, images in outputs.items() if images is not None}:
            return _select_format(valid_outputs, probe, generator)
    return groups[0][0]


def _rank_orders(names: list[str]) -> list[set[bool]]:
    """Return the groups of `is_label_first` values to try, in order. Two conclusive names exclude the other order."""
    # A name scores 1 if it means a label and -1 if it means z.
    first, second = (bool(_LABEL_NAME.search(name)) - bool(_Z_NAME.search(name)) for name in [*names, "", ""][:2])
    if first == second:
        return [{False, True}]
    return [{first > second}] if first == -second else [{first > second}, {first < second}]


def _select_format(outputs: dict[InputFormat, Tensor], probe: Probe, generator: nn.Module) -> InputFormat:
    penalties = {key: (len(probe.find_equal_labels(images)), _ignores_z(images)) for key, images in outputs.items()}
    best = min(penalties, key=penalties.__getitem__)
    for other, images in outputs.items():
        if penalties[other] == penalties[best] and other.arguments != best.arguments:
            # Outputs also differ if they are random or NaN, which verification reports.
            repeated = probe.run(InputAdapter(generator, probe.class_count, other))
            if not _is_close(outputs[best], images) and repeated is not None and _is_close(images, repeated):
                raise InputError(
                    f"The generator accepts both {best}, and {other}, and the images differ. "
                    f"Choose with --arguments {best.arguments} or --arguments {other.arguments} "
                    "(`arguments=` in Python)."
                )
    return best


def get_parameter_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]


def validate_input_dependence(generator: nn.Module, probe: Probe) -> None:
    """Raise InputError if the output ignores z or the label. Comparing ONNX with PyTorch cannot detect that."""
    if (images := probe.run(generator)) is None:
        return  # Verification reports why the generator fails.
    if equal_labels := probe.find_equal_labels(images):
        first, second = equal_labels[0]
        problem = f"ignores the label: labels {first} and {second} give the same images"
    elif _ignores_z(images):
        problem = "ignores z: different z give the same image"
    else:
        return
    raise InputError(
        f"The generator's output {problem} when it takes {generator.input_format}. "
        "Check its forward method and its weights, or add --force to export it anyway."
    )
