import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cgan_base.errors import CganError, InputError
from cgan_cli.options import Json, Model, SkipDamaged, Threads


def evaluate(
    model: Model,
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="The real dataset that the model was trained on, including its held-out images."
        ),
    ],
    as_json: Json = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write an HTML report with plots and example images.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with status 1 if the generated images of any class look like another class, are noise, lack "
            "diversity or copy training images, or if the class has too few real images to evaluate.",
        ),
    ] = False,
    min_utility: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            help="Exit with status 1 if either classifier's utility is below R. Utility is the accuracy after "
            "training on generated images, divided by that after training on real ones.",
        ),
    ] = None,
    save_classifier: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.onnx",
            help="Save the CNN that was trained on the real images, for `cgan generate --classifier`.",
        ),
    ] = None,
    images: Annotated[
        int | None,
        typer.Option(
            help="The maximum number of real training images. By default, 50,000 for the CNN (30,000 for grayscale "
            "images of at most 32 px) and 5,000 for the linear probe."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            help="The number of steps of each CNN training run. By default, it depends on the dataset's size."
        ),
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The pretrained network for the linear probe, FID and KID: a Hugging Face model name, a directory, "
            "or none. By default, facebook/dinov2-small for images above 32 px, and otherwise none.",
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A text file with DATA's class names, one per line in label order."),
    ] = None,
    trust_split: Annotated[
        bool,
        typer.Option(
            "--trust-split",
            help="Assume that the model was not trained on DATA's held-out images, when cgan cannot verify that.",
        ),
    ] = False,
    skip_damaged: SkipDamaged = False,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite an existing --report or --save-classifier file.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The random seed for the generated images and the classifiers.")] = 0,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda",
            help="The device that generates the images, as in `cgan sample`. Unless it is cpu, the classifiers use a "
            "GPU if PyTorch has one.",
        ),
    ] = "auto",
    threads: Threads = None,
) -> None:
    """Tell whether a model's images improve a classifier.

    Trains classifiers on real images, generated images and both, tests them on held-out real images, and recommends
    one training set. Also checks each class for wrong labels, noise, low diversity and copies of training images.
    """
    if min_utility is not None and not 0 <= min_utility < math.inf:
        raise InputError(f"--min-utility must be a finite number of at least 0, such as 0.9, not {min_utility}.")

    import cgan_eval
    from cgan_eval.report.findings import describe_failure, describe_low_utility, list_findings
    from cgan_eval.report.text import format_scores

    scores = cgan_eval.evaluate(
        model,
        data,
        images=images,
        steps=steps,
        features=features,
        classes=classes,
        trust_split=trust_split,
        skip_damaged=skip_damaged,
        report=report,
        save_classifier=save_classifier,
        force=force,
        seed=seed,
        device=device,
        threads=threads,
    )
    print(json.dumps(asdict(scores), indent=2) if as_json else format_scores(scores), flush=True)
    if check and as_json:
        print(*list_findings(scores), sep="\n", file=sys.stderr)
    failures = [describe_failure(scores)] if check and not scores.passed else []
    if min_utility is not None and (message := describe_low_utility(scores, min_utility)):
        failures.append(message)
    if failures:
        raise CganError("\n".join(failures))
