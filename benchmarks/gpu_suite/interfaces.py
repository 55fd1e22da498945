"""Time `Sampler`, `generate` and `cgan serve` on a GPU, and the default export on both devices."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import requests

from benchmarks.gpu_suite.timing import REQUEST_SIZES, measure_seconds
from benchmarks.support.commands import make_parser
from benchmarks.support.generators import GENERATOR_SPECS
from benchmarks.support.markdown import print_header, print_row
from cgan_serve import Sampler, generate
from tests.support.serving import start_server

DATASET_BYTES = 2 * 2**30


def measure_sampler(path, device, labels):
    """Return the seconds to open a sampler, its images per second, and its seconds for one image."""
    start_time = time.perf_counter()
    sampler = Sampler(path, device)
    open_seconds = time.perf_counter() - start_time
    rate = len(labels) / measure_seconds(partial(sampler.sample, labels), 0.3)
    return open_seconds, rate, measure_seconds(partial(sampler.sample, labels[:1]), 0.1)


def measure_generate(path, count, output_directory):
    start_time = time.perf_counter()
    generate(path, output_directory, n=count, format="npz", progress=False)
    seconds = time.perf_counter() - start_time
    shutil.rmtree(output_directory)
    return seconds


def benchmark_generator(name, directory):
    spec = GENERATOR_SPECS[name]
    generator, labels = spec.build(), spec.make_conditions(REQUEST_SIZES[name])
    report = spec.export(generator, directory / "cuda.onnx", target="cuda")
    default_path = spec.export(generator, directory / "default.onnx").path

    def benchmark_sampler(route, path, device, count):
        open_seconds, rate, latency = measure_sampler(path, device, labels[:count])
        print_row(name, route, f"{open_seconds:.1f}", f"{rate:,.0f}", f"{1000 * latency:.2f}")
        return rate

    sampler_rate = benchmark_sampler("`Sampler`, `--target cuda`", report.path, "cuda", len(labels))
    benchmark_sampler("`Sampler`, default export on the GPU", default_path, "cuda", len(labels) // 16)
    benchmark_sampler("`Sampler`, default export on the CPU", default_path, "cpu", len(labels) // 64)
    count = DATASET_BYTES // report.metadata.output.bytes
    start_seconds, seconds = (measure_generate(report.path, n, directory / "set") for n in (10, count))
    rate = count / (seconds - start_seconds)
    print_row(name, "`generate`, npz", f"{start_seconds:.1f}", f"{rate:,.0f} ({rate / sampler_rate:.0%})", "")
    start_time = time.perf_counter()
    with start_server(f"m={report.path}") as server, requests.Session() as client:
        open_seconds = time.perf_counter() - start_time

        def send_request(**query):
            client.get(f"{server.url}/v1/models/m/sample", params=query, timeout=60).raise_for_status()

        rate = 256 / measure_seconds(partial(send_request, n=256, format="npy"), 0.3)
        latency = measure_seconds(partial(send_request, n=1, format="png"), 0.2)
        print_row(name, "`serve`, one client", f"{open_seconds:.1f}", f"{rate:,.0f}", f"{1000 * latency:.2f}")


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("generators", nargs="*", default=list(REQUEST_SIZES))
    options = parser.parse_args()
    print_header("Generator", "Route", "Start, s", "Images per second", "One image, ms")
    for generator_name in options.generators:
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmark_generator(generator_name, Path(temp_directory))
