"""The training loop, which runs steps and saves checkpoints."""

import math
import sys
import time
from dataclasses import replace

import torch
from tqdm import tqdm

from cgan_base.errors import CganError
from cgan_base.log import logger
from cgan_data.lineage import Lineage
from cgan_data.loading.dataset import Dataset
from cgan_train.config.run_spec import RunSpec
from cgan_train.engine.batches import RealBatches
from cgan_train.engine.distributed import DistributedContext
from cgan_train.engine.malloc import disable_malloc_trim
from cgan_train.engine.signals import defer_stop_signals
from cgan_train.engine.step import Gan
from cgan_train.monitoring.collapse import find_collapsed_classes
from cgan_train.monitoring.previews import render_preview
from cgan_train.monitoring.quality import compute_quality
from cgan_train.storage.checkpoint import Checkpoint
from cgan_train.storage.run_directory import RunDirectory
from cgan_train.torch_state import get_random_state, seed_generators, set_random_state

_QUALITY_KEYS = ("quality", "best_quality", "best_step")
_NOTABLE_QUALITY_LOSS = 0.1
_SAVE_COUNT = 10
_CHECKPOINT_OVERHEAD_BYTES = 2**20
_MIN_SECONDS_BETWEEN_SAVES, _MAX_SECONDS_BETWEEN_SAVES = 5, 600


class Trainer:
    """All processes make the same decisions, because they base them on all-reduced values."""

    def __init__(
        self,
        spec: RunSpec,
        dataset: Dataset,
        context: DistributedContext,
        run_directory: RunDirectory,
        lineage: Lineage,
    ) -> None:
        self._spec, self._dataset, self._context, self._run_directory = spec, dataset, context, run_directory
        self._lineage = lineage
        self.gan = Gan(spec.config, spec.architecture, context)
        if not context.is_main_process:  # Networks start equal; batches and noise differ per process.
            seed_generators((spec.seed + context.rank) % 2**64, context.device)
        self._batches = RealBatches(dataset, spec.config.batch_size, spec.config.balance, context.device)
        self._step, self._seconds, self._progress = 0, 0.0, 0.0
        self._has_uncollapsed_checkpoint = False
        self._collapse_message: str | None = None
        self._quality: float | None = None
        self._best_quality: float | None = None
        self._best_step: int | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.training is not None
        process_state = checkpoint.training["processes"][self._context.rank]
        self.gan.load_state(checkpoint.training | process_state)
        set_random_state(process_state["random"], self._context.device)
        self._batches.pending_indices = process_state["pending"]
        self._step, self._seconds = checkpoint.run["step"], checkpoint.run["seconds"]
        self._progress = self._spec.budget.compute_progress(self._step, self._seconds)
        self._quality, self._best_quality, self._best_step = (checkpoint.run[key] for key in _QUALITY_KEYS)
        self._has_uncollapsed_checkpoint = not checkpoint.run["collapsed"]
        self._lineage, self._collapse_message = checkpoint.lineage, checkpoint.collapse_message

    def run(self, shows_progress: bool) -> None:
        if self._progress < 1:
            self._run_steps(shows_progress)
        best_quality, quality = self._best_quality or 0, self._quality or 0
        if shows_progress and best_quality - quality > _NOTABLE_QUALITY_LOSS:
            logger.warning(
                f"The quality score fell from {best_quality:.2f} at step {self._best_step:,} to {quality:.2f}. "
                f"{self._run_directory.best_path} contains the earlier generator, which may be more useful."
            )
        if self._collapse_message:
            raise CganError(
                f"{self._collapse_message} Train in a new directory with a larger budget, or with a lower g_lr and "
                f"d_lr than {self._spec.config.g_lr:g} and {self._spec.config.d_lr:g} (--set g_lr=VALUE)."
            )

    def _run_steps(self, shows_progress: bool) -> None:
        saved_progress, saved_seconds, stop_requested = self._progress, self._seconds, 0.0
        last_warm_up_step = self._step + self.gan.warm_up_step_count
        with (
            defer_stop_signals() as received_signals,
            disable_malloc_trim(),
            _make_progress_bar(shows_progress, self._progress) as bar,
            self._run_directory.open_log(
                self._step, self._context.is_main_process, self._estimate_checkpoint_bytes()
            ) as log,
        ):
            while self._progress < 1 and not stop_requested:
                start_time = time.perf_counter()
                losses = self.gan.step(self._batches, self._progress)
                self.gan.ema.update(self._step + 1)
                step_seconds, has_diverged, stop_requested = self._context.all_reduce_max(
                    time.perf_counter() - start_time,
                    not math.isfinite(sum(losses)),
                    bool(received_signals or self._run_directory.write_error),
                )
                if has_diverged:
                    raise self._make_divergence_error()
                self._step += 1
                self._seconds += step_seconds if self._step > last_warm_up_step else 0.0
                self._progress = self._spec.budget.compute_progress(self._step, self._seconds)
                log.add(self._step, self._seconds, losses)
                status = f"step {self._step:,}, D {losses.d_loss:.2f}, G {losses.g_loss:.2f}"
                quality_text = "" if self._quality is None else f", quality {self._quality:.2f}"
                bar.set_postfix_str(status + quality_text, refresh=False)
                bar.update(self._progress - bar.n)
                unsaved_seconds = self._seconds - saved_seconds
                is_save_due = (
                    self._progress - saved_progress >= 1 / _SAVE_COUNT and unsaved_seconds >= _MIN_SECONDS_BETWEEN_SAVES
                )
                if (
                    is_save_due
                    or stop_requested
                    or unsaved_seconds >= _MAX_SECONDS_BETWEEN_SAVES
                    or self._progress == 1
                ):
                    log.flush()
                    self._save_checkpoint()
                    saved_progress, saved_seconds = self._progress, self._seconds
                    (stop_requested,) = self._context.all_reduce_max(
                        bool(stop_requested or self._run_directory.write_error)
                    )
        if self._progress < 1:
            raise CganError(f"Training was stopped at step {self._step:,}. The same command resumes it.")

    def _estimate_checkpoint_bytes(self) -> int:
        """Each network is stored with two Adam moments, the EMA twice, and a few integers per image."""
        networks = [*self.gan.networks.values()] * 3 + [self.gan.ema.network] * 2
        weight_bytes = sum(tensor.nbytes for network in networks for tensor in network.state_dict().values())
        index_bytes = 32 * len(self._dataset.labels) * self._context.world_size
        return weight_bytes + index_bytes + 2 * self._lineage.ancestor_hashes.nbytes + _CHECKPOINT_OVERHEAD_BYTES

    def _save_checkpoint(self) -> None:
        """Save a checkpoint and a preview. Diverged or collapsed weights never replace a healthy checkpoint."""
        spec, dataset, context = self._spec, self._dataset, self._context
        generator = self.gan.ema.copy_with_calibrated_batch_norm(
            self._batches.representative_conditions, spec.config.z_dim, spec.config.batch_size
        )
        is_finite = all(
            tensor.isfinite().all()
            for tensor in (*generator.state_dict().values(), *self.gan.discriminator.parameters())
        )
        state = self.gan.get_state()
        process_state = {
            "random": get_random_state(context.device),
            "pending": self._batches.pending_indices.clone(),
            "lecam": state.pop("lecam"),
        }
        checkpoint = Checkpoint(
            generator=generator,
            architecture=spec.architecture,
            classes=dataset.classes,
            fingerprint=dataset.fingerprint,
            run=spec.to_dict()
            | {
                "threads": torch.get_num_threads(),
                "step": self._step,
                "seconds": self._seconds,
                "progress": self._progress,
            },
            training=state | {"processes": context.all_gather_object(process_state)},
            split_rule=dataset.split_rule.to_dict(),
            training_hashes=dataset.hashes,
            lineage=self._lineage,
            images_per_class=tuple(dataset.counts) if dataset.classes else None,
        )
        is_finite, collapsed_classes = context.all_gather_object(
            (is_finite, find_collapsed_classes(checkpoint, dataset) if is_finite and context.is_main_process else [])
        )[0]
        if not is_finite:
            raise self._make_divergence_error()
        if context.is_main_process:
            self._update_quality(checkpoint, bool(collapsed_classes))
        scores = dict(zip(_QUALITY_KEYS, (self._quality, self._best_quality, self._best_step), strict=True))
        checkpoint = replace(checkpoint, run=checkpoint.run | scores | {"collapsed": collapsed_classes})
        keeps_previous = bool(collapsed_classes) and self._has_uncollapsed_checkpoint
        self._collapse_message = checkpoint.collapse_message
        if keeps_previous:
            self._collapse_message = (
                f"{self._collapse_message} {self._run_directory.checkpoint_path} is from before that."
            )
        self._has_uncollapsed_checkpoint |= not collapsed_classes
        if context.is_main_process:
            if collapsed_classes and self._progress < 1:
                logger.warning(f"{self._collapse_message} It may still recover.")
            self._run_directory.write_preview(self._step, *render_preview(checkpoint, dataset))
            if self._quality is not None:
                self._run_directory.record_quality(checkpoint)
            if not keeps_previous:
                self._run_directory.save_checkpoint(checkpoint)
            elif self._progress == 1:
                self._run_directory.record_collapse(self._step)

    def _update_quality(self, checkpoint: Checkpoint, is_collapsed: bool) -> None:
        """One image per class can score well, so collapsed weights are never the best."""
        self._quality = compute_quality(checkpoint, self._dataset, self._context.device)
        if self._quality is not None and not is_collapsed and self._quality >= (self._best_quality or 0):
            self._best_quality, self._best_step = self._quality, self._step

    def _make_divergence_error(self) -> CganError:
        path = self._run_directory.checkpoint_path
        checkpoint_note = f" {path} is from before that." if path.exists() else ""
        return CganError(
            f"Training diverged after {self._step:,} steps.{checkpoint_note} "
            "Try a lower g_lr and d_lr, in a new directory."
        )


def _make_progress_bar(shows_progress: bool, progress: float) -> tqdm:
    """Without a terminal, the bar writes one line per 30 seconds, so that job logs stay short."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        total=1.0,
        initial=progress,
        disable=not shows_progress,
        mininterval=0.5 if is_terminal else 30,
        maxinterval=60,
        miniters=0,
        smoothing=0,
        bar_format="Training {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
        + ("" if is_terminal else "\n"),
    )
