"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model file from `cgan export`, hf://OWNER/REPO/FILE for one on the Hugging Face Hub, "
        "or demo for the bundled Fashion-MNIST model.",
    ),
]
Seed = Annotated[
    int | None,
    typer.Option(help="The random seed, to reproduce a result. By default, a new seed is drawn and printed."),
]
Truncation = Annotated[
    float | None,
    typer.Option(
        metavar="T",
        help="Restrict the generator's input noise to [-T, T], for more typical but less varied images. "
        "The default is the model's own value, if it has one; inf disables truncation.",
    ),
]
Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cpu|cuda",
        help="The device to run on. auto selects a usable GPU for a model exported with --target cuda, "
        "and otherwise the CPU.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(help="The number of CPU threads. By default, one per core that this process may use.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON instead of text.")]
SkipDamaged = Annotated[
    bool, typer.Option("--skip-damaged", help="Skip and list the dataset's unreadable images instead of failing.")
]
Input = Annotated[
    str | None,
    typer.Option(
        "--input",
        metavar="PATH",
        help="The input images, segmentation masks or vectors, for a model that takes those instead of classes: "
        "an .npy or .npz file, an image file or directory, or a table of vectors.",
    ),
]
