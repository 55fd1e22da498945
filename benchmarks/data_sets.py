"""Time `generate` in every format, against `Sampler.sample` alone and against a plain onnxruntime loop.

    python benchmarks/data_sets.py [MODEL]...    throughput, in alternating rounds
    python benchmarks/data_sets.py --scale       time and memory for 100,000 and 1,000,000 images of the bundled model

Every time includes loading the model. The plain loop runs the plain ONNX export at its fastest batch size.
"""

import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.support.commands import CGAN_EXECUTABLE, make_parser, silence_warnings
from benchmarks.support.generators import BUNDLED_CHECKPOINT, CLASS_COUNT, GENERATOR_SPECS, Z_DIM
from benchmarks.support.markdown import print_header, print_row
from benchmarks.support.peers import export_plain_onnx
from benchmarks.support.plain_writers import WRITERS, generate_batches
from cgan_base.hardware import get_cpu_count
from cgan_export import export
from cgan_serve import Sampler, generate
from cgan_train.storage.checkpoint import Checkpoint

IMAGE_COUNTS = {"bundled": 20_000, "narrow-32": 10_000, "sngan-128": 300}


def measure_throughput(write, count):
    with tempfile.TemporaryDirectory() as output_directory:
        os.sync()  # Keeps the writeback of the previous route's files out of this measurement.
        start_time = time.perf_counter()
        write(Path(output_directory))
        return count / (time.perf_counter() - start_time)


def run_plain_loop(model, data_format, count, batch_size, output_directory):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    WRITERS[data_format](output_directory, generate_batches(session, count, batch_size, CLASS_COUNT), CLASS_COUNT)


def benchmark_model(name, directory, round_count):
    count, model, plain_path = IMAGE_COUNTS[name], "demo", directory / "plain.onnx"
    if name == "bundled":
        example_inputs = np.zeros((4, Sampler().metadata.z_dim), np.float32), np.arange(4)
        export_plain_onnx(Checkpoint.load(BUNDLED_CHECKPOINT).generator, plain_path, example_inputs)
    else:
        model = export(GENERATOR_SPECS[name].build(), directory / "cgan.onnx", z_dim=Z_DIM, classes=CLASS_COUNT).path
    routes = {"sampler": lambda _: Sampler(model).sample(np.arange(count) % CLASS_COUNT, seed=0)}
    for data_format in WRITERS:
        routes[data_format] = partial(generate, model, n=count, format=data_format, progress=False)
        if name == "bundled":
            run_trial = partial(run_plain_loop, plain_path, data_format, count // 8)
            trial_rates = {size: measure_throughput(partial(run_trial, size), 1) for size in (8, 16, 32, 64, 256)}
            batch_size = max(trial_rates, key=trial_rates.get)
            routes[f"plain {data_format}"] = partial(run_plain_loop, plain_path, data_format, count, batch_size)
    runs = [{route: measure_throughput(write, count) for route, write in routes.items()} for _ in range(round_count)]
    rates = {route: statistics.median(run[route] for run in runs) for route in routes}
    for data_format in WRITERS:
        cgan_rate, plain_rate = rates[data_format], rates.get(f"plain {data_format}")
        plain_cells = (f"{plain_rate:,.0f}", f"{cgan_rate / plain_rate:.2f}x") if plain_rate else ("", "")
        print_row(name, data_format, f"{cgan_rate:,.0f}", f"{cgan_rate / rates['sampler']:.0%}", *plain_cells)


def benchmark_large_datasets():
    print_header("Format", "100,000 images", "1,000,000 images")
    for data_format in WRITERS:
        cells = []
        for count in (10**5, 10**6):
            with tempfile.TemporaryDirectory() as output_directory:
                os.sync()
                command = [CGAN_EXECUTABLE, "generate", "demo", "-o", output_directory, "-n", str(count)]
                timed_command = ["/usr/bin/time", "-f", "%e %M", *command, "--format", data_format]
                stderr = subprocess.run(timed_command, check=True, capture_output=True).stderr
                seconds, peak_kib = stderr.split()[-2:]
                cells.append(f"{float(seconds):.1f} s, {int(peak_kib) * 1024 / 1e6:.0f} MB")
        print_row(data_format, *cells)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(IMAGE_COUNTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", action="store_true", help="measure the time and memory of large datasets")
    options = parser.parse_args()
    silence_warnings()
    if options.scale:
        return benchmark_large_datasets()
    print_header("Model", "Format", "Images per second", "Of the sampler's throughput", "Plain loop", "Speedup")
    for name in options.models:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_model(name, Path(directory), options.rounds)


if __name__ == "__main__":
    main()
