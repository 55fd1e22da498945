"""Runs an evaluation: validates the options, loads the data, calls an evaluator and writes the output files."""

import math
import os
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from cgan_base.atomic import write_file_atomically
from cgan_base.errors import CganError, InputError, get_first_line
from cgan_base.hardware import resolve_threads
from cgan_base.validation import resolve_seed, validate_int
from cgan_data.classes import ClassSpec
from cgan_data.images.transforms import Shape
from cgan_data.loading.dataset import Data
from cgan_eval.context import MAX_PIXEL_BYTES, EvaluationContext
from cgan_eval.labeled.evaluation import evaluate_labeled
from cgan_eval.labeled.per_class import ClassReportData
from cgan_eval.networks.cnn import is_small_grayscale
from cgan_eval.networks.onnx_classifier import export_classifier, is_saved_classifier
from cgan_eval.networks.pretrained import DEFAULT_NETWORK, PretrainedNetwork
from cgan_eval.paired.evaluation import evaluate_paired
from cgan_eval.progress import Progress
from cgan_eval.report.html import render_html
from cgan_eval.scores import AnyScores
from cgan_eval.splits import load_splits
from cgan_serve.sampler import Model, Sampler
from cgan_train.torch_state import isolate_torch_state

_MIN_IMAGES, _MAX_IMAGES, _MAX_CLASSES, _MAX_STEPS = 100, 10**6, 2000, 10**6
_DEFAULT_PROBE_IMAGES, _MAX_SIDE_WITHOUT_PROBE = 5000, 32


def evaluate(
    model: Model,
    data: Data,
    *,
    images: int | None = None,
    steps: int | None = None,
    features: str | PathLike[str] | None = None,
    classes: ClassSpec | None = None,
    trust_split: bool = False,
    skip_damaged: bool = False,
    report: str | PathLike[str] | None = None,
    save_classifier: str | PathLike[str] | None = None,
    force: bool = False,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> AnyScores:
    """Score a model file against the real data that it was trained on. docs/evaluation.md explains the scores.

    `images` is the maximum number of real training images, and `steps` the length of each CNN's training. `features`
    names the pretrained network, or is "none". `report` and `save_classifier` are the paths of an HTML and an ONNX
    file to write. Return `Scores` for a model with classes, and `ConditionedScores` for any other.
    """
    sampler, seed, stages = Sampler(model, device, threads), resolve_seed(seed), Progress(progress)
    metadata, class_count = sampler.metadata, len(sampler.classes)
    if class_count > _MAX_CLASSES:
        raise InputError(f"The model has {class_count:,} classes, but evaluation supports at most {_MAX_CLASSES:,}.")
    max_images = get_default_image_count(metadata.shape) if images is None else images
    validate_int("images", max_images, max(_MIN_IMAGES, class_count), _MAX_IMAGES)
    if steps is not None:
        validate_int("steps", steps, 10, _MAX_STEPS)
    if report is not None:
        _validate_output_path("--report", Path(report), (".html", ".htm"), force)
    if save_classifier is not None:
        _validate_classifier_path(Path(save_classifier), sampler, force)
    if features is None:
        has_probe = not metadata.condition and max(metadata.shape[:2]) > _MAX_SIDE_WITHOUT_PROBE
        features = DEFAULT_NETWORK if has_probe else "none"

    stages.log("Loading the real images")
    with isolate_torch_state(seed, resolve_threads(threads)):
        splits = load_splits(data, metadata, classes, trust_split, skip_damaged, seed)
    try:
        torch_device, pretrained = _select_torch_device(device), None
        if torch_device.type == "cuda":
            stages.log(f"Training on {torch.cuda.get_device_name(torch_device)}")
        with isolate_torch_state(seed, resolve_threads(threads)):
            if features != "none":
                stages.log(f"Loading the pretrained network {features}")
                pretrained = PretrainedNetwork(str(features), torch_device)
        context = EvaluationContext(
            sampler=sampler,
            splits=splits,
            max_training_images=max_images,
            max_probe_images=images or _DEFAULT_PROBE_IMAGES,
            steps=steps,
            pretrained=pretrained,
            seed=seed,
            device=torch_device,
            progress=stages,
        )
        with isolate_torch_state(seed, resolve_threads(threads)):
            scores, report_data = _run_evaluator(context, save_classifier)
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        raise CganError(f"The GPU failed: {get_first_line(error):.120}\nPass --device cpu to avoid it.") from None
    if report is not None:
        page = render_html(Path(sampler.model.name).name, scores, report_data)
        write_file_atomically(Path(report), page.encode(errors="replace"))
    return scores


def get_default_image_count(shape: Shape) -> int:
    return min(30_000 if is_small_grayscale(shape) else 50_000, MAX_PIXEL_BYTES // math.prod(shape))


def _run_evaluator(
    context: EvaluationContext, classifier_path: str | PathLike[str] | None
) -> tuple[AnyScores, list[ClassReportData] | np.ndarray]:
    if context.sampler.metadata.condition:
        return evaluate_paired(context)
    scores, report_data, classifier = evaluate_labeled(context)
    if classifier_path is not None:
        write_file_atomically(Path(classifier_path), export_classifier(classifier, context.sampler.classes))
        context.progress.log(f"Saved the classifier to {classifier_path}")
    return scores, report_data


def _select_torch_device(device: str) -> torch.device:
    """`device="cuda"` is binding only for sampling, because ONNX Runtime may have a GPU while PyTorch has none."""
    if device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _validate_classifier_path(path: Path, sampler: Sampler, force: bool) -> None:
    if sampler.metadata.condition:
        raise InputError(f"--save-classifier needs a model with classes, not {sampler.metadata.condition.noun}.")
    if path.is_file() and path.stat().st_size == len(content := sampler.model.content) and path.read_bytes() == content:
        raise InputError(f"{path} is the model that is being evaluated. Choose another name for --save-classifier.")
    _validate_output_path(
        "--save-classifier", path, (".onnx",), force or (path.is_file() and is_saved_classifier(path))
    )


def _validate_output_path(option: str, path: Path, suffixes: tuple[str, ...], may_replace: bool) -> None:
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{option} must name a file that ends in {suffixes[0]}, not {path}.")
    if path.exists() and not may_replace:
        raise InputError(f"{path} already exists. Choose another name, or replace it with --force.")
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}, because {directory} is not a writable directory.")
