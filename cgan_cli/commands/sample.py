import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from cgan_cli.options import Device, Input, Model, Seed, Threads, Truncation
from cgan_cli.sampler_loading import open_sampler


def sample(
    model: Model = "demo",
    class_names: Annotated[
        list[str] | None,
        typer.Option(
            "--class",
            metavar="NAME",
            help="A class to show, by name; may be repeated. By default, the first 40 classes.",
        ),
    ] = None,
    labels: Annotated[
        list[int] | None,
        typer.Option("--label", metavar="INDEX", help="A class to show, by its index from 0; may be repeated."),
    ] = None,
    input_path: Input = None,
    column_count: Annotated[int, typer.Option("-n", min=1, help="The number of images per row.")] = 10,
    same_noise: Annotated[
        bool,
        typer.Option(
            "--same-noise", help="Use one noise vector per column, so that rows differ only in class or input."
        ),
    ] = False,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="The image file to write: .png, .jpg or .webp.")
    ] = Path("sheet.png"),
    seed: Seed = None,
    truncation: Truncation = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Preview a model as a grid of generated images.

    The grid has one captioned row per class, or per input for a model that takes --input.
    """
    import numpy as np

    from cgan_base.errors import InputError
    from cgan_base.validation import resolve_seed
    from cgan_data.images.grid import (
        DEFAULT_ROWS,
        make_class_captions,
        prepend_condition_column,
        validate_grid,
        write_grid,
    )
    from cgan_data.images.transforms import to_pixels
    from cgan_serve.request import ImageRequest, resolve_conditions, resolve_labels

    atexit.register(gc.freeze)  # The garbage collections at exit would take an eighth of this command's time.
    sampler, seed = open_sampler(model, device, threads), resolve_seed(seed)
    classes, metadata = sampler.classes, sampler.metadata
    requested_classes: list[str | int] = [*(class_names or []), *(labels or [])]
    if input_path is None:
        if not requested_classes and len(classes) > DEFAULT_ROWS:
            print(f"Showing {DEFAULT_ROWS} of {len(classes):,} classes; choose others with --class.", file=sys.stderr)
        conditions = resolve_labels(metadata, requested_classes or range(min(len(classes), DEFAULT_ROWS)))
        # A row shows the first images that `generate` gives its class, regardless of the other rows.
        first_indices, index_step, captions = conditions, len(classes), make_class_captions(conditions, classes)
    elif metadata.condition is None or requested_classes:
        raise InputError(
            "--input requires a model without classes, and excludes --class and --label. See `cgan info MODEL`."
        )
    else:
        from cgan_data.loading.inputs import read_inputs

        inputs = read_inputs(input_path, metadata.condition, sampler.executor.threads, DEFAULT_ROWS + 1)
        if _is_input_file(out, Path(input_path), inputs.names):
            raise InputError(f"--out {out} would overwrite a file of --input {input_path}. Choose another --out.")
        limit_note = f"Showing the first {DEFAULT_ROWS} inputs." if len(inputs.array) > DEFAULT_ROWS else None
        for note in filter(None, (inputs.note, limit_note)):
            print(note, file=sys.stderr)
        conditions = resolve_conditions(metadata, None, inputs.array[:DEFAULT_ROWS])
        captions = inputs.names[:DEFAULT_ROWS]
        first_indices, index_step = np.arange(len(conditions)), len(conditions)
    validate_grid(out, len(conditions), column_count, metadata.shape)

    indices = np.arange(column_count) * index_step + (0 * first_indices if same_noise else first_indices)[:, None]
    truncation = metadata.noise.resolve_truncation(truncation)
    request = ImageRequest(conditions.repeat(column_count, 0), indices.ravel(), seed, truncation)
    rows = to_pixels(sampler.executor.run_request(request)).reshape(*indices.shape, *metadata.shape)
    write_grid(out, prepend_condition_column(metadata.condition, conditions, rows), captions)
    print(f"Wrote {out}: {indices.size:,} images, seed {seed}, on {sampler.device}")


def _is_input_file(path: Path, input_path: Path, input_names: list[str]) -> bool:
    """Return whether `path` is the input file, or an existing file in a directory of input images."""
    if not path.exists():
        return False
    if not input_path.is_dir():
        return path.samefile(input_path)
    directory = path.parent.resolve()
    if directory.samefile(input_path):  # The inputs may all be in a subdirectory, such as mask/.
        return any((directory / name).is_file() for name in input_names)
    return any(parent.samefile(input_path) for parent in directory.parents) or any(
        child.is_dir() and child.samefile(directory) for child in input_path.iterdir()
    )
