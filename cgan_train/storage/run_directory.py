"""The files of a run: `ckpt.pt`, `best.pt`, `previews/`, `losses.csv` and `tensorboard/`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch.utils.tensorboard import summary

from cgan_base.atomic import write_file_atomically
from cgan_base.errors import CganError, InputError
from cgan_data.images.decoding import decode
from cgan_data.images.grid import write_grid
from cgan_data.images.image_file import ImageFile
from cgan_data.structure.file_tree import RUN_MARKER_FILE, is_system_file
from cgan_train.losses import StepLosses
from cgan_train.storage.checkpoint import Checkpoint
from cgan_train.storage.event_file import EventFile

_LOG_INTERVAL_STEPS = 50


class LossLog:
    """Writes the mean losses of the steps since the previous row. Without `write_row`, it discards them."""

    def __init__(self, write_row: Callable[[int, float, np.ndarray], None] | None = None) -> None:
        self._write_row = write_row
        self._pending_rows: list[tuple[float, ...]] = []

    def add(self, step: int, seconds: float, losses: StepLosses) -> None:
        self._pending_rows.append((step, seconds, *losses))
        if step % _LOG_INTERVAL_STEPS == 0:
            self.flush()

    def flush(self) -> None:
        if self._pending_rows and self._write_row:
            step, seconds, *_ = self._pending_rows[-1]
            self._write_row(int(step), seconds, np.mean(self._pending_rows, axis=0)[2:])
        self._pending_rows.clear()


class RunDirectory:
    """A failed write does not raise at once. It sets `write_error`, so that the run can save a checkpoint and stop.

    Disk space for one checkpoint stays reserved during training, and is released just before each is written.
    """

    def __init__(self, directory: str | PathLike[str], on_save: Callable[[Checkpoint], object] | None) -> None:
        """Raise InputError unless `directory` is missing, empty or a run directory."""
        if directory == "":
            raise InputError("The output directory's name is empty.")
        self._path = path = Path(directory)
        self.checkpoint_path, self._on_save = path / "ckpt.pt", on_save
        self.best_path = path / "best.pt"
        self.write_error: OSError | None = None
        self._event_file: EventFile | None = None
        self._reservation, self._reserved_bytes, self._saved_step = ExitStack(), 0, 0
        if path.exists() and (not path.is_dir() or self._contains_other_files()):
            raise InputError(
                f"{path} already exists and is neither empty nor a run to resume. Choose another directory."
            )

    def _contains_other_files(self) -> bool:
        entries = [entry.name for entry in self._path.iterdir() if not is_system_file(entry.name, hidden=False)]
        return bool(entries) and not (self._path / RUN_MARKER_FILE).exists()

    @contextmanager
    def acquire_lock(self, is_main_process: bool) -> Iterator[None]:
        """Create and lock the directory in the main process. Raise InputError if another run holds the lock."""
        with ExitStack() as stack:
            if is_main_process:
                self._path.mkdir(parents=True, exist_ok=True)
                (self._path / RUN_MARKER_FILE).touch()
                try:
                    stack.enter_context(FileLock(self._path / ".lock", timeout=0))
                except Timeout:
                    raise InputError(f"Another process is training in {self._path}.") from None
            yield

    def load_checkpoint(self) -> Checkpoint | None:
        return Checkpoint.load(self.checkpoint_path) if self.checkpoint_path.exists() else None

    @contextmanager
    def open_log(self, step: int, is_main_process: bool, checkpoint_bytes: int) -> Iterator[LossLog]:
        """Log from `step` on, with `checkpoint_bytes` of disk space reserved. Raise CganError if a write failed."""
        if not is_main_process:
            yield LossLog()
            return
        self._saved_step, self._reserved_bytes = step, checkpoint_bytes
        with self._reservation:
            with self._catch_write_error():
                self._discard_after(step)
                self._reserve_space()
                self._event_file = EventFile(self._path / "tensorboard", step + 1)
            self._raise_write_error()
            yield LossLog(self._write_losses)
        self._raise_write_error()

    def _discard_after(self, step: int) -> None:
        """Remove what a killed run logged or wrote after its last checkpoint."""
        csv_path = self._path / "losses.csv"
        rows = csv_path.read_text().splitlines(keepends=True)[1:] if csv_path.exists() else []
        kept_rows = [
            row
            for row in rows
            if row.endswith("\n") and (step_text := row.split(",")[0]).isdecimal() and int(step_text) <= step
        ]
        for temp_path in self._path.glob(".cgan-*.partial"):
            temp_path.unlink()
        for preview_path in self._path.glob("previews/step-*.png"):
            if (step_text := preview_path.stem.removeprefix("step-")).isdecimal() and int(step_text) > step:
                preview_path.unlink()
        write_file_atomically(
            csv_path, "".join([",".join(["step", "seconds", *StepLosses._fields]) + "\n", *kept_rows]).encode()
        )

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._write_checkpoint(checkpoint) and self._on_save:
            with torch.random.fork_rng(devices=[]):
                self._on_save(checkpoint)

    def record_quality(self, checkpoint: Checkpoint) -> None:
        """Log the checkpoint's quality score, and keep its generator as `best.pt` if that score is the run's best."""
        step = checkpoint.run["step"]
        with self._catch_write_error():
            if self._event_file and not self.write_error:
                self._event_file.append(step=step, summary=summary.scalar("quality", checkpoint.run["quality"]))
            if checkpoint.run["best_step"] == step and not self.write_error:
                replace(checkpoint, training=None).save(self.best_path)

    def record_collapse(self, step: int) -> None:
        """Record in the last checkpoint, without changing its weights, that its run ended in collapse at `step`."""
        checkpoint = Checkpoint.load(self.checkpoint_path)
        self._write_checkpoint(replace(checkpoint, run=checkpoint.run | {"collapsed_at_step": step}))

    def write_preview(self, step: int, grid: np.ndarray, captions: Sequence[str]) -> None:
        path = self._path / "previews" / f"step-{step:07}.png"
        with self._catch_write_error():
            write_grid(path, grid, captions)
            if self._event_file and not self.write_error:
                image = summary.image("samples", decode(ImageFile(str(path)))[0], dataformats="HWC")
                self._event_file.append(step=step, summary=image)

    def _write_losses(self, step: int, seconds: float, means: np.ndarray) -> None:
        if self.write_error or not self._event_file:  # A failed write may have left an incomplete last record.
            return
        with self._catch_write_error():
            with (self._path / "losses.csv").open("a") as file:
                file.write(f"{step},{seconds:.1f}," + ",".join(f"{mean:.4f}" for mean in means) + "\n")
            for name, mean in zip(StepLosses._fields, means, strict=True):
                self._event_file.append(step=step, summary=summary.scalar(name, mean))

    def _write_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint was written."""
        self._reservation.close()
        with self._catch_write_error():
            checkpoint.save(self.checkpoint_path)
            self._saved_step = checkpoint.run["step"]
            if checkpoint.progress < 1:
                self._reserve_space()
        return bool(self._saved_step == checkpoint.run["step"])

    def _reserve_space(self) -> None:
        """The temporary file has no name, so the operating system frees it even if the process is killed."""
        with ExitStack() as stack:
            file = stack.enter_context(TemporaryFile(dir=self._path))
            file.write(bytes(self._reserved_bytes))
            file.flush()
            self._reservation.push(stack.pop_all())

    @contextmanager
    def _catch_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error

    def _raise_write_error(self) -> None:
        if error := self.write_error:
            state = (
                f"{self.checkpoint_path} contains step {self._saved_step:,}"
                if self._saved_step
                else "No step was saved"
            )
            raise CganError(
                f"Cannot write to {self._path}: {error.strerror or error}. {state}. Make at least "
                f"{math.ceil(2 * self._reserved_bytes / 2**20):,} MiB available there; the same command then resumes."
            )
