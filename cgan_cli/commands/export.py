import sys
from pathlib import Path
from typing import Annotated

import typer

from cgan_cli.options import Threads


def export(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A checkpoint from `cgan train`, StudioGAN, BigGAN-PyTorch, mimicry or pytorch-pretrained-BigGAN, "
            "or the weights for --module.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="MODEL",
            help="The model file to write. By default, CHECKPOINT with the suffix .onnx.",
        ),
    ] = None,
    target: Annotated[
        str,
        typer.Option(
            metavar="cpu|cuda|portable",
            help="What to optimize the model for: ONNX Runtime on a CPU, ONNX Runtime on a GPU, or other runtimes.",
        ),
    ] = "cpu",
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="fp32|fp16|int8",
            help="The model's numeric precision. By default, fp16 for --target cuda and otherwise fp32.",
        ),
    ] = None,
    output: Annotated[
        str,
        typer.Option(
            metavar="uint8|float32",
            help="The model's output type: uint8 pixels [N, H, W, C], or float32 values [N, C, H, W] in [-1, 1].",
        ),
    ] = "uint8",
    single: Annotated[
        bool, typer.Option("--single", help="Optimize --target cpu for single-image latency instead of throughput.")
    ] = False,
    truncation: Annotated[
        float | None,
        typer.Option(
            metavar="T",
            help="Store T as the model's default truncation, which restricts the input noise to [-T, T] for more "
            "typical but less varied images.",
        ),
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|COUNT",
            help="A text file with the class names, one per line in label order, or the number of classes.",
        ),
    ] = None,
    module: Annotated[
        str | None,
        typer.Option(
            metavar="FILE:CLASS",
            help="Load the weights into your own PyTorch generator, such as model.py:Generator. FILE is executed.",
        ),
    ] = None,
    z_dim: Annotated[
        int | None, typer.Option(metavar="D", help="For --module: the length of the generator's noise vector z.")
    ] = None,
    value_range: Annotated[
        str | None,
        typer.Option(
            "--range",
            metavar="tanh|sigmoid",
            help="For --module: the generator's output range, [-1, 1] for tanh or [0, 1] for sigmoid. "
            "By default, tanh if the output is clearly signed.",
        ),
    ] = None,
    noise: Annotated[
        str | None,
        typer.Option(
            metavar="normal|uniform|uniform01",
            help="For --module: the distribution of z in training. normal (the default) is torch.randn, "
            "uniform is uniform on [-1, 1], and uniform01 is torch.rand.",
        ),
    ] = None,
    arguments: Annotated[
        str | None,
        typer.Option(
            metavar="z,index|z,one-hot|index,z|one-hot,z",
            help="For --module: the argument order and label encoding of forward(), if export cannot detect them.",
        ),
    ] = None,
    entry: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For --module: the key of the weights to load, if CHECKPOINT has several that match."
        ),
    ] = None,
    eps: Annotated[
        float | None,
        typer.Option(
            help="For StudioGAN, BigGAN-PyTorch and mimicry checkpoints: the batch norm epsilon used in training, "
            "if it was not that project's default."
        ),
    ] = None,
    activation: Annotated[
        str | None,
        typer.Option(
            metavar="relu|leaky_relu|elu|gelu",
            help="For StudioGAN, BigGAN-PyTorch and mimicry checkpoints: the activation function used in training, "
            "if it was not relu.",
        ),
    ] = None,
    upsampling: Annotated[
        str | None,
        typer.Option(
            metavar="nearest|bilinear",
            help="For StudioGAN, BigGAN-PyTorch and mimicry checkpoints: the upsampling mode used in training, "
            "if it was not that project's default.",
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Export even if the training run collapsed, or if the output ignores z or the label."
        ),
    ] = False,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda",
            help="The device that verifies and times the model. auto selects a usable GPU for --target cuda or "
            "--precision fp16, and otherwise the CPU.",
        ),
    ] = "auto",
    threads: Threads = None,
) -> None:
    """Convert a checkpoint to an ONNX model file.

    The model is verified against PyTorch before it is written. Prints the graph rewrites, the error and the speed.
    """
    import cgan_export
    from cgan_data.images.transforms import describe_shape
    from cgan_serve import Sampler
    from cgan_serve.benchmark import time_sampler

    report = cgan_export.export(
        checkpoint,
        out,
        classes=int(classes) if classes and classes.isdecimal() else classes,
        target=target,
        precision=precision,
        output=output,
        single=single,
        truncation=truncation,
        module=module,
        z_dim=z_dim,
        range=value_range,
        noise=noise,
        arguments=arguments,
        entry=entry,
        eps=eps,
        activation=activation,
        upsampling=upsampling,
        force=force,
        device=device,
        threads=threads,
    )
    metadata, agreement = report.metadata, report.agreement
    conditioning = metadata.condition or f"{len(metadata.classes):,} classes"
    for warning in report.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if report.recognised:
        print(f"Recognised: {report.recognised}")
    if module and not noise:
        print(
            "Assumed, since the file does not say: --noise normal (torch.randn). "
            "Use --noise uniform01 for torch.rand, or --noise uniform for [-1, 1]."
        )
    if report.assumed:
        settings = " ".join(f"--{key} {value}" for key, value in vars(report.assumed).items())
        print(f"Assumed, since the file does not say: {settings}")
    print(
        f"Wrote {report.path}: {report.path.stat().st_size / 1e6:.2f} MB, {conditioning}, "
        f"{describe_shape(metadata.shape)}, target {target}, {metadata.precision}"
    )
    for rewrite, count in report.rewrites.items():
        print(f"  {rewrite}: {count}")
    print(
        f"Error against PyTorch: at most {agreement.max_error:.2g} of 255 grey levels, with "
        f"{agreement.share_differing:.3%} of values differing, over {agreement.images:,} images"
        + (" of all classes" if metadata.classes else ""),
        flush=True,
    )
    if metadata.precision != "fp32":
        simulation_note = ", with the rounding simulated on the CPU" if agreement.simulated else ""
        print(f"PSNR: at least {agreement.psnr:.1f} dB{simulation_note}", flush=True)
    if not agreement.simulated:
        sampler = Sampler(report.path, device, threads)
        timing = time_sampler(sampler, sampler.executor.threads * sampler.executor.job_size, seconds=0.5)
        hardware = f"{sampler.device}, {sampler.executor.threads} threads"
        print(f"Speed: {timing.images_per_second:,.0f} images per second ({hardware})")
