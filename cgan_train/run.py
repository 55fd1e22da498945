"""`train`, which starts, resumes or fine-tunes a run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch

from cgan_base.errors import InputError
from cgan_base.log import logger
from cgan_base.validation import resolve_seed
from cgan_data.classes import ClassSpec
from cgan_data.conditions import PRESETS, Condition
from cgan_data.formats.pairs import PAIR_DIRECTORY_NAMES
from cgan_data.lineage import Lineage
from cgan_data.loading.dataset import Data, Dataset, load_dataset
from cgan_data.loading.preprocess import MAX_SIDE
from cgan_data.loading.split import SplitRule
from cgan_train.budget_check import validate_budget
from cgan_train.config.budget import Budget, choose_max_side
from cgan_train.config.loader import get_requested_condition, resolve_config
from cgan_train.config.run_spec import (
    PHOTO_PRESET,
    RunSpec,
    list_presets,
    make_resume_spec,
    make_run_spec,
    select_preset,
)
from cgan_train.engine.distributed import DistributedContext, init_distributed
from cgan_train.engine.trainer import Trainer
from cgan_train.engine.transfer import transfer_weights
from cgan_train.storage.checkpoint import Checkpoint
from cgan_train.storage.run_directory import RunDirectory
from cgan_train.torch_state import isolate_torch_state

_VALIDATION_BATCH_SIZE = 256


def train(
    data: Data,
    run: str | PathLike[str],
    *,
    preset: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    size: int | None = None,
    holdout: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, object] | None = None,
    classes: ClassSpec | None = None,
    start_from: str | PathLike[str] | None = None,
    skip_damaged: bool = False,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
    on_save: Callable[[Checkpoint], object] | None = None,
) -> Path:
    """Train on `data` for `minutes` or `steps` (ten minutes by default), and return the checkpoint's path.

    `data` is a path, (images, labels) or a torch Dataset. With the presets pix2pix, spade and vector, input images,
    masks or vectors replace the labels. `run` is the output directory; repeating a call resumes a stopped run,
    and a larger budget extends it. Without `preset`, images above 32 px use "photo" and smaller ones "default".
    `settings` override the preset's values, `classes` names the labels, and `start_from` is a checkpoint to fine-tune.
    `holdout` is the fraction of each class to hold out if `data` has no test split.

    Progress is written to standard error. SIGINT and SIGTERM take effect after a checkpoint is saved. `on_save` is
    called with each saved checkpoint. A run that diverges or ends in mode collapse raises `CganError`.
    """
    source = None if start_from is None else Checkpoint.load(Path(start_from))
    shape = None if source is None else source.architecture.shape
    if shape and size not in (None, max(shape[:2])):
        raise InputError(f"Fine-tuning keeps the checkpoint's size of {max(shape[:2])} px, so size cannot be {size}.")
    has_preset = preset is not None or source is not None
    tables, budget = list_presets(preset, settings or {}, source), Budget.from_arguments(minutes, steps)
    table = next(iter(tables.values()))
    run_directory, condition = RunDirectory(run, on_save), get_requested_condition(table)
    if condition and source and source.architecture.condition:
        condition = replace(
            source.architecture.condition, swapped=table.get("swap", source.architecture.condition.swapped)
        )
    with init_distributed(device) as context:
        thread_count, shows_progress = context.resolve_thread_count(threads), progress and context.is_main_process
        stored = context.all_gather_object(
            _get_stored_choices(run_directory.load_checkpoint() or source) if context.is_main_process else None
        )[0]
        if stored and stored.preset in tables:
            tables = {stored.preset: tables[stored.preset]}
        max_side = MAX_SIDE
        if PHOTO_PRESET in tables:
            photo_config = resolve_config(tables[PHOTO_PRESET], (MAX_SIDE, MAX_SIDE, 3))
            max_side = stored.side if stored else choose_max_side(photo_config, budget, context.device.type)
        dataset = load_dataset(
            data,
            size=size,
            max_side=max_side,
            classes=classes,
            holdout=holdout,
            split_rule=stored.split_rule if stored and holdout is None else None,
            shape=shape,
            condition=condition,
            skip_damaged=skip_damaged,
            threads=thread_count,
        )
        _validate_dataset(dataset, has_preset, condition if source else None)
        if len(set(context.all_gather_object(dataset.fingerprint))) > 1:
            raise InputError("The processes of this run see different training images.")
        shared_seed = context.all_gather_object(resolve_seed(seed))[0]
        table = tables[preset := select_preset(tables, dataset.shape)]
        spec = make_run_spec(
            preset, table, dataset, budget, shared_seed, context.world_size, source, context.device.type
        )
        if not context.all_gather_object(run_directory.checkpoint_path.exists())[0]:
            with isolate_torch_state(spec.seed, thread_count, context.device), torch.enable_grad():
                validate_budget(spec, dataset, context)
        with run_directory.acquire_lock(context.is_main_process):
            # Only the main process needs access to the run directory.
            previous = run_directory.load_checkpoint() if context.is_main_process else None
            if previous := context.all_gather_object(previous)[0]:
                spec = make_resume_spec(spec, table, dataset, previous, seed is not None, run)
            if shows_progress:
                _log_start(spec, dataset, context, thread_count, previous)
                if not (size or stored) and dataset.resized_count and max(dataset.shape) == max_side < MAX_SIDE:
                    logger.info(
                        f"{max_side} px is the largest size that suits --minutes {budget.minutes:g} on this device. "
                        "Give more minutes or --size for larger images."
                    )
            with isolate_torch_state(spec.seed, thread_count, context.device), torch.enable_grad():
                lineage = source.derive_lineage(dataset) if source else Lineage()
                trainer = Trainer(spec, dataset, context, run_directory, lineage)
                if previous:
                    trainer.restore(previous)
                else:
                    if source:
                        transfer_weights(source, trainer.gan, spec.architecture, dataset.classes)
                    trainer.gan.fit_to_dataset(dataset, context)
                trainer.run(shows_progress)
    return run_directory.checkpoint_path


def _log_start(
    spec: RunSpec, dataset: Dataset, context: DistributedContext, thread_count: int, previous: Checkpoint | None
) -> None:
    widths, hardware = ", ".join(map(str, spec.architecture.widths)), f"{context.device}, {thread_count} threads"
    if context.world_size > 1:
        hardware += f", in each of {context.world_size} processes"
    logger.info(dataset.summary())
    logger.info(f"Preset {spec.preset}, generator widths {widths}; seed {spec.seed}; {hardware}")
    if previous:
        is_finished = spec.budget.compute_progress(previous.run["step"], previous.run["seconds"]) == 1
        logger.info(f"The run {'is finished' if is_finished else 'resumes'} at step {previous.run['step']:,}.")


class _StoredChoices(NamedTuple):
    """What an earlier run chose by default, and a run that continues from it must keep."""

    preset: str
    side: int
    split_rule: SplitRule


def _get_stored_choices(checkpoint: Checkpoint | None) -> _StoredChoices | None:
    if checkpoint is None:
        return None
    side = max(checkpoint.architecture.shape[:2])
    return _StoredChoices(checkpoint.run["preset"], side, SplitRule.from_dict(checkpoint.split_rule))


def _validate_dataset(dataset: Dataset, has_preset: bool, source_condition: Condition | None) -> None:
    for condition_name, directory_names in PAIR_DIRECTORY_NAMES.items():
        if not has_preset and {name.lower().removesuffix("s") for name in dataset.classes} == set(directory_names):
            raise InputError(
                f"The directories {' and '.join(dataset.classes)} look like pairs: "
                f"add --preset {PRESETS[condition_name]}. If they are two classes, add --preset default."
            )
    if source_condition:  # The checkpoint to fine-tune fixes the mask values or the vector range.
        try:
            for start in range(0, len(dataset.conditions), _VALIDATION_BATCH_SIZE):
                source_condition.validate(dataset.conditions[start : start + _VALIDATION_BATCH_SIZE])
        except InputError as error:
            raise InputError(f"The dataset does not match the checkpoint to fine-tune (--from): {error}") from None
