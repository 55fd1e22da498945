import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from cgan_base.errors import InputError
from cgan_cli.options import Seed, SkipDamaged, Threads


def train(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA",
            help="The training dataset: a directory with one subdirectory of images per class, a zip or tar archive, "
            "a table of files and labels, or Parquet, WebDataset, npz, IDX or CIFAR files. "
            "`cgan info DATA` shows how it is read.",
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            "--out", "-o", metavar="RUN", help="The directory for the checkpoint and logs. An existing run is resumed."
        ),
    ],
    preset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The architecture, losses and hyperparameters. By default, photo for images above 32 px, which "
            "downloads a ResNet-18, and default for smaller ones. Others are methods such as sngan or biggan. "
            "pix2pix, spade and vector condition on images, segmentation masks and vectors instead of classes.",
        ),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="The training time in minutes. By default, 10.")] = None,
    steps: Annotated[
        int | None,
        typer.Option(help="Train for this many steps instead of --minutes. With --seed, the run is reproducible."),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            metavar="PX",
            help="Resize the images so that the longer side has PX pixels (8 to 256). "
            "By default, the preset photo uses the largest size that suits --minutes.",
        ),
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The fraction of each class to hold out for `cgan eval`, if DATA has no test or validation split. "
            "By default, enough images to evaluate the class.",
        ),
    ] = None,
    seed: Seed = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting of the preset, such as batch_size=32; may be repeated.",
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A text file with the class names, one per line in label order, if DATA's labels are numbers.",
        ),
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="CKPT", help="Fine-tune the checkpoint CKPT instead of training from scratch."),
    ] = None,
    skip_damaged: SkipDamaged = False,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda",
            help="The device to train on. auto selects a GPU if PyTorch can use one, and otherwise the CPU.",
        ),
    ] = "auto",
    threads: Threads = None,
) -> None:
    """Train a conditional GAN on labeled images.

    Writes the checkpoint RUN/ckpt.pt, which `cgan export` converts to a model file. To resume an interrupted run,
    repeat the command. A larger --minutes or --steps extends the run.
    """
    overrides = {}
    for setting in settings or []:
        key, separator, value = setting.partition("=")
        if not separator:
            raise InputError(f"--set takes KEY=VALUE, such as batch_size=32, not {setting!r}.")
        overrides[key.strip()] = value.strip()

    import cgan_train

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. The same command resumes the run."))
    checkpoint = cgan_train.train(
        data,
        out,
        preset=preset,
        minutes=minutes,
        steps=steps,
        size=size,
        holdout=holdout,
        seed=seed,
        settings=overrides,
        classes=classes,
        start_from=start_from,
        skip_damaged=skip_damaged,
        device=device,
        threads=threads,
    )
    if os.environ.get("RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" in os.environ:
        return
    print(checkpoint, flush=True)
    print(
        f"Previews are in {checkpoint.with_name('previews')}. Next: cgan export {shlex.quote(str(checkpoint))}",
        file=sys.stderr,
    )
