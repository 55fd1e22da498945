import json
from dataclasses import asdict
from typing import Annotated

import typer

from cgan_cli.options import Device, Json, Model, Threads
from cgan_cli.sampler_loading import open_sampler


def bench(
    model: Model = "demo",
    batch_sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--batch-size",
            metavar="N",
            min=1,
            max=2**20,
            help="A batch size to measure; may be repeated. By default, 1, 8, 64 and 256.",
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="The measurement time per batch size.")] = 1.0,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Measure a model's throughput and latency.

    Prints images per second and the p50, p95 and p99 latency for each batch size.
    """
    from cgan_serve.benchmark import time_sampler

    sampler = open_sampler(model, device, threads)
    timings = (time_sampler(sampler, size, seconds) for size in batch_sizes or (1, 8, 64, 256))
    if as_json:
        configuration = {"model": model, "device": sampler.device, "threads": sampler.executor.threads}
        print(json.dumps(configuration | {"timings": [asdict(timing) for timing in timings]}, indent=2))
        return
    print(f"{model} on {sampler.device}, {sampler.executor.threads} threads")
    print(f"{'batch':>6}{'images/s':>11}{'p50 ms':>11}{'p95 ms':>11}{'p99 ms':>11}{'calls':>8}")
    for timing in timings:
        latencies = "".join(f"{ms:>11,.2f}" for ms in (timing.p50_ms, timing.p95_ms, timing.p99_ms))
        print(f"{timing.batch_size:>6}{timing.images_per_second:>11,.0f}{latencies}{timing.calls:>8}", flush=True)
