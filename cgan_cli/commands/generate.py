import re
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from cgan_base.errors import InputError, format_list
from cgan_cli.options import Device, Input, Model, Seed, Threads, Truncation

if TYPE_CHECKING:
    from cgan_serve.generation import GenerationResult


def generate(
    model: Model,
    out: Annotated[
        str,
        typer.Option(
            "--out", "-o", metavar="OUT", help="The output directory, or an object store URL such as s3://bucket/set."
        ),
    ],
    image_count: Annotated[
        int | None, typer.Option("-n", help="The total number of images, divided evenly among the classes.")
    ] = None,
    per_class: Annotated[int | None, typer.Option(help="The number of images per class.")] = None,
    counts: Annotated[
        list[str] | None,
        typer.Option(
            metavar="cat=100,dog=20",
            help="The number of images for each named class; may be repeated. Other classes get none.",
        ),
    ] = None,
    balance: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="Generate the images that each class of the real dataset DATA needs to match its largest class.",
        ),
    ] = None,
    include_real: Annotated[
        bool,
        typer.Option(
            "--include-real",
            help="For --balance: also write DATA's training images at the model's size, and its held-out images as a "
            "test split. The field synthetic marks the generated images.",
        ),
    ] = False,
    trust_split: Annotated[
        bool,
        typer.Option(
            "--trust-split",
            help="For --include-real: assume that the model was not trained on DATA's held-out images, when cgan "
            "cannot verify that.",
        ),
    ] = False,
    classifier: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.onnx",
            help="Store this classifier's class probabilities with each image, for use as soft labels. "
            "`cgan eval --save-classifier` writes such a file.",
        ),
    ] = None,
    min_confidence: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help="For --classifier: redraw each synthetic image until the probability of its class is at least P.",
        ),
    ] = None,
    input_path: Input = None,
    per_input: Annotated[
        int | None, typer.Option(help="For --input: the number of images per input. By default, 1.")
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="For --balance: a text file with DATA's class names, one per line in label order."
        ),
    ] = None,
    skip_damaged: Annotated[
        bool,
        typer.Option(
            "--skip-damaged", help="For --balance: skip and list DATA's unreadable images instead of failing."
        ),
    ] = False,
    data_format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="folder|parquet|webdataset|npz",
            help="The dataset format. folder is one file per image in a directory per class. The others are archives "
            "of many images.",
        ),
    ] = "folder",
    image_format: Annotated[
        str | None,
        typer.Option(metavar="png|jpeg|webp", help="The image encoding, png by default. --format npz has none."),
    ] = None,
    seed: Seed = None,
    truncation: Truncation = None,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N",
            help="Divide the dataset among N independent jobs, and run job I, counted from 0. "
            "All jobs need the same --seed and other options.",
        ),
    ] = None,
    part_size: Annotated[
        int | None,
        typer.Option(
            help="The maximum number of images in a part: one archive, or one group of image files. An interrupted run "
            "keeps its finished parts. By default, up to 100,000 for archives and 10,000 for --format folder."
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Write to a non-empty OUT. A dataset that cgan wrote there is repaired if it has the same settings "
            "and --seed, and otherwise replaced once the new one is complete. Other files are kept.",
        ),
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS|local",
            help="Run on the Ray cluster at ADDRESS, or start a local one. --threads then applies to each worker.",
        ),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Generate a labeled dataset from a model.

    Set its size with one of -n, --per-class, --counts and --balance, or pass --input for a model without classes.
    To resume an interrupted run, repeat the command.
    """
    import cgan_serve

    parsed_shard = None
    if shard is not None:
        if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)):
            raise InputError(f"--shard must have the form I/N, such as 0/4, not {shard!r}.")
        parsed_shard = int(match[1]), int(match[2])
    # SystemExit unwinds the stack, which deletes the temporary files when a scheduler stops the job.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    result = cgan_serve.generate(
        model,
        out,
        n=image_count,
        per_class=per_class,
        counts=",".join(counts) if counts else None,
        balance=balance,
        inputs=input_path,
        per_input=per_input,
        classes=classes,
        skip_damaged=skip_damaged,
        include_real=include_real,
        trust_split=trust_split,
        classifier=classifier,
        min_confidence=min_confidence,
        format=data_format,
        image_format=image_format,
        seed=seed,
        truncation=truncation,
        shard=parsed_shard,
        part_size=part_size,
        force=force,
        ray=ray,
        device=device,
        threads=threads,
    )
    if result.backups:
        print(f"{result.path} has backups of modified files: {format_list(result.backups, 3)}.", file=sys.stderr)
    details = f"seed {result.seed}, on {result.device}"
    if not result.complete:
        print(
            f"Shard {shard} of {result.path} is done: {result.generated_count:,} images generated, {details}. "
            "Other shards remain."
        )
    elif result.generated_count:
        run_summary = (
            "" if result.generated_count == result.images else f" ({result.generated_count:,} generated by this run)"
        )
        counts_by_class = result.real_counts or result.counts
        content = f"of {_describe_classes(counts_by_class)}" if counts_by_class else "with their inputs"
        print(f"Wrote {result.path}: {result.images:,} images{run_summary} {content}, {details}")
        _print_composition(result)
    else:
        print(f"Nothing left to generate: {result.path} is complete, with {result.images:,} images, seed {result.seed}")


def _print_composition(result: "GenerationResult") -> None:
    synthetic_count, real_count = sum(result.counts.values()), sum(result.real_counts.values())
    if real_count:
        print(f"train: {real_count:,} real, and {synthetic_count:,} synthetic of {_describe_classes(result.counts)}")
        print(f"test: {sum(result.test_counts.values()):,} real")
    if (rejected_count := result.rejected_count) is not None:
        print(f"--min-confidence rejected {rejected_count:,} of {rejected_count + synthetic_count:,} draws")


def _describe_classes(counts: dict[str, int]) -> str:
    """Return the number of classes that have images, and their names if other classes have none."""
    names = [repr(name) for name, count in counts.items() if count]
    description = "1 class" if len(names) == 1 else f"{len(names):,} classes"
    return description if len(names) == len(counts) else f"{description} ({format_list(names, 5)})"
