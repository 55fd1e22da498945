"""`generate`: validates the arguments, prepares the output, generates the missing parts and commits the dataset."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cgan_base.dependencies import require_extra
from cgan_base.errors import CganError, InputError
from cgan_base.hardware import resolve_threads, validate_device
from cgan_base.log import logger
from cgan_base.validation import resolve_seed, resolve_shard
from cgan_data.classes import ClassSpec
from cgan_data.loading.dataset import Data
from cgan_serve.generation.chunks import Sources, validate_pass_rates
from cgan_serve.generation.counts import resolve_counts
from cgan_serve.generation.layouts import LAYOUTS, stores_encoded_images, validate_formats
from cgan_serve.generation.manifest import MANIFEST_NAME, Manifest, PartChecksum
from cgan_serve.generation.output.backups import back_up_file, find_modified_files, list_backups
from cgan_serve.generation.output.commit import commit_dataset
from cgan_serve.generation.output.prepare import prepare_output
from cgan_serve.generation.output.stores import PathOrUrl, open_store
from cgan_serve.generation.output.transaction import OutputTransaction, get_state_file_name
from cgan_serve.generation.output.writers import create_writer
from cgan_serve.generation.parts import generate_parts
from cgan_serve.generation.sources.classifier import Classifier, validate_min_confidence
from cgan_serve.generation.sources.inputs import Inputs, InputsFingerprint, load_inputs
from cgan_serve.generation.sources.real_images import load_real_images
from cgan_serve.generation.spec import MAX_PARTS, GenerationSpec, count_parts
from cgan_serve.model_file.container import ModelFile
from cgan_serve.sampler import Model, Sampler


@dataclass(frozen=True, kw_only=True)
class GenerationResult:
    path: Path | str
    """The output directory, or the URL as a string without its credentials."""
    seed: int
    counts: dict[str, int]
    """The whole dataset's synthetic image count for each class name of the model."""
    real_counts: dict[str, int]
    """The same for the real training images. Empty without `include_real`."""
    test_counts: dict[str, int]
    """The same for the test split. Empty without `include_real`."""
    images: int
    """The number of images in the whole dataset, real and synthetic."""
    device: str
    generated_count: int
    """The number of images that this call wrote. The rest belong to other shards or to a previous run."""
    complete: bool
    """Whether all shards have finished and the manifest exists."""
    rejected_count: int | None
    """The number of draws that `min_confidence` rejected. None without it, or until the dataset is complete."""
    backups: list[str]
    """The names in `path` of the backups of modified files that this or a previous call replaced."""


def generate(
    model: Model,
    out: PathOrUrl,
    *,
    n: int | None = None,
    per_class: int | None = None,
    counts: Mapping[Any, int] | str | None = None,
    balance: Data | None = None,
    inputs: Inputs | None = None,
    per_input: int | None = None,
    classes: ClassSpec | None = None,
    skip_damaged: bool = False,
    include_real: bool = False,
    trust_split: bool = False,
    classifier: str | PathLike[str] | None = None,
    min_confidence: float | None = None,
    format: str = "folder",
    image_format: str | None = None,
    seed: int | None = None,
    truncation: float | None = None,
    shard: tuple[int, int] | None = None,
    part_size: int | None = None,
    force: bool = False,
    ray: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> GenerationResult:
    """Write a labeled dataset to the directory or URL `out`, or resume the one that an identical call started.

    Exactly one of `n`, `per_class`, `counts` and `balance` sets the image counts. A model without classes takes
    `inputs`, which is a path or an array, and `per_input` instead. `include_real` adds the training and the held-out
    images of `balance`. `classifier` is an ONNX file whose probabilities are stored, and a synthetic image is redrawn
    until that of its class reaches `min_confidence`. `shard` is (index, count). `ray` is the address of a Ray cluster
    or "local"; `threads` then applies to each worker. docs/generate.md describes all arguments.
    """
    device, thread_count = validate_device(device), resolve_threads(1 if ray and threads is None else threads)
    shard_index, shard_count = (0, 1) if shard is None else resolve_shard(shard, MAX_PARTS)
    if shard is not None and seed is None:
        raise InputError("shard (--shard) requires a seed (--seed), which must be the same for all shards.")
    if ray is not None:
        if not ray:
            raise InputError("ray (--ray) is empty. Pass the address of a Ray cluster, or local.")
        require_extra("ray", "ray")
    if include_real and balance is None:
        raise InputError("include_real (--include-real) requires the real dataset: pass balance (--balance DATA).")
    if trust_split and not include_real:
        raise InputError("trust_split (--trust-split) requires include_real (--include-real).")
    if (min_confidence := validate_min_confidence(min_confidence)) is not None and classifier is None:
        raise InputError("min_confidence (--min-confidence) requires a classifier (--classifier FILE.onnx).")
    if image_format is None and stores_encoded_images(format):
        image_format = "png"
    validate_formats(format, image_format)
    model_file, store = model if isinstance(model, ModelFile) else ModelFile.read(model), open_store(out)
    if not (store.is_local or LAYOUTS[format].supports_object_store):
        raise InputError("An object store requires the format parquet, webdataset or npz, not one file per image.")
    metadata, condition = model_file.metadata, model_file.metadata.condition
    if condition and (include_real or classifier is not None):
        raise InputError("This model has no classes, so it accepts neither --include-real nor --classifier.")
    input_array = load_inputs(metadata, inputs, resolve_threads(threads), progress)
    loaded_classifier, real = None if classifier is None else Classifier.read(classifier, metadata), None
    if include_real and balance is not None:
        if isinstance(balance, str | PathLike) and Path(balance).resolve() == Path(store.name).resolve():
            raise InputError(f"{store.name} is the real dataset, whose images would be duplicated. Choose another -o.")
        real = load_real_images(balance, metadata, classes, skip_damaged, trust_split, resolve_threads(threads))
    sources = Sources(inputs=input_array, real=real, classifier=loaded_classifier)
    class_counts = resolve_counts(
        metadata,
        n=n,
        per_class=per_class,
        counts=counts,
        balance=balance,
        data_classes=classes,
        skip_damaged=skip_damaged,
        input_count=None if input_array is None else len(input_array),
        per_input=per_input,
        real_counts=_name_counts(metadata.classes, real.fingerprint.train_counts) if real else None,
    )
    image_bytes = math.prod(metadata.shape) + (4 * len(metadata.classes) if loaded_classifier else 0)
    train_count = sum(class_counts) + (len(real.train_order) if real else 0)
    test_count = len(real.test_order) if real else 0
    test_parts = count_parts(test_count, image_bytes, format, 1, part_size) if test_count else 0
    truncation = metadata.noise.resolve_truncation(truncation)
    spec = GenerationSpec(
        model_sha256=model_file.sha256,
        shape=metadata.shape,
        classes=metadata.classes,
        counts=class_counts,
        seed=resolve_seed(seed),
        truncation=None if truncation == math.inf else truncation,
        format=format,
        image_format=image_format,
        shards=shard_count,
        parts=count_parts(train_count, image_bytes, format, shard_count, part_size) + test_parts,
        inputs=InputsFingerprint.from_array(condition, input_array) if condition and input_array is not None else None,
        real=real.fingerprint if real else None,
        test_parts=test_parts,
        classifier_sha256=loaded_classifier.sha256 if loaded_classifier else None,
        min_confidence=min_confidence,
    )
    # Load the model before any write, because loading may fail. A Ray cluster's GPUs may be on other machines.
    uses_remote_gpus = ray is not None and (device == "cuda" or (device == "auto" and metadata.target == "cuda"))
    sampler = None if uses_remote_gpus else Sampler(model_file, device, thread_count)
    device = sampler.device if sampler else "cuda"
    if sampler and sampler.note and progress:
        logger.info(sampler.note)
    if sampler:
        validate_pass_rates(sampler.executor, spec, sources)

    output = prepare_output(store, spec, has_seed=seed is not None, force=force)
    spec, generated_count = output.spec, 0
    try:
        shard_parts = spec.get_shard_parts(shard_index)
        parts = _prepare_pending_parts(output, shard_parts, force)
        total, pending_count = _count_images(spec, shard_parts), _count_images(spec, parts)
        with tqdm(
            total=total, initial=total - pending_count, unit=" images", disable=None if progress else True
        ) as bar:
            if ray and parts:
                from cgan_serve.generation.ray_backend import generate_parts_on_ray

                generate_parts_on_ray(ray, model_file, output, parts, bar.update, sources, device, threads)
            elif sampler:
                generate_parts(sampler, output, parts, bar.update, sources)
        generated_count, is_complete = pending_count, commit_dataset(output)
    except (FileNotFoundError, CganError) as error:
        # A concurrent run of this shard may have finished all parts, and renamed or deleted this run's state files.
        if isinstance(error, InputError) or not (is_complete := commit_dataset(output)):
            raise
    return GenerationResult(
        path=Path(store.name) if store.is_local else store.name,
        seed=spec.seed,
        counts=_name_counts(spec.classes, spec.counts),
        real_counts=_name_counts(spec.classes, spec.order.real_counts),
        test_counts=_name_counts(spec.classes, spec.order.test_counts),
        images=spec.image_count,
        device=device,
        generated_count=generated_count,
        complete=is_complete,
        rejected_count=_count_rejected_draws(output),
        backups=list_backups(store),
    )


def _name_counts(classes: Iterable[str], counts: Iterable[int]) -> dict[str, int]:
    return dict(zip(classes, counts, strict=False))


def _count_rejected_draws(output: OutputTransaction) -> int | None:
    if output.spec.min_confidence is None or not (manifest := output.read_manifest()):
        return None
    return sum(int(manifest.get_redraw_counts(part).sum()) for part in range(output.spec.parts))


def _count_images(spec: GenerationSpec, parts: Iterable[int]) -> int:
    return sum(len(spec.get_part_rows(part)) for part in parts)


def _prepare_pending_parts(output: OutputTransaction, parts: list[int], force: bool) -> list[int]:
    """Return the `parts` to generate: those without a checksum, and corrupt ones, which this function discards."""
    if manifest := output.read_manifest():
        checksums = {part: manifest.checksums[part] for part in parts}
    else:
        entries = set(output.store.list_entries())
        finished_parts = (part for part in parts if get_state_file_name(output.spec, f"done-{part}") in entries)
        checksums = {part: checksum for part in finished_parts if (checksum := output.read_part_checksum(part))}
    corrupt_parts = [part for part, checksum in checksums.items() if not output.verify_part(part, checksum)]
    if corrupt_parts and manifest and not force:
        raise InputError(
            f"The dataset in {output.store.name} no longer matches its manifest: files were modified or deleted. "
            "--force regenerates them, and keeps a backup of each modified file."
        )
    stale_files = {part: _back_up_stale_files(output, part, checksums[part], bool(manifest)) for part in corrupt_parts}
    if corrupt_parts and manifest:
        _reopen_dataset(output, manifest)
    for part, names in stale_files.items():
        output.discard_part(part, names)
    return sorted({*parts} - checksums.keys() | {*corrupt_parts})


def _back_up_stale_files(output: OutputTransaction, part: int, checksum: PartChecksum, is_complete: bool) -> list[str]:
    """Return the files to delete before a corrupt part is regenerated. Those with final names get a backup."""
    if output.is_staged and not is_complete:
        return output.list_write_names(part)
    if create_writer(output).validates_existing_files and not checksum.file_crc32 and not output.is_staged:
        return []  # Without per-file checksums, the writer compares each file with the regenerated image.
    names = find_modified_files(output, output.spec, part, checksum)
    for name in names:
        back_up_file(output, name)
    return names


def _reopen_dataset(output: OutputTransaction, manifest: Manifest) -> None:
    """Return a complete dataset to the writing state, so that its corrupt parts can be regenerated."""
    output.write_atomically(get_state_file_name(output.spec, "plan"), Manifest(output.spec).to_json())
    for part, checksum in enumerate(manifest.checksums):
        output.write_part_checksum(part, checksum)
    output.make_directories()
    output.store.delete(MANIFEST_NAME)
