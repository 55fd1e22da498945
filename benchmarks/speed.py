"""Compare the sampling speed of cgan with that of each peer, which is another runtime for the same generator.

Each peer first tries every batch size and thread layout. Its fastest setting then alternates with cgan for several
rounds, and the medians are compared. cgan's time is that of `Sampler.sample`, which includes noise generation and the
conversion to uint8. The peers receive precomputed noise and return floats.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from benchmarks.support import speed_docs
from benchmarks.support.commands import make_parser, silence_warnings
from benchmarks.support.generators import CLASS_COUNT, GENERATOR_SPECS
from benchmarks.support.markdown import print_header, print_row, read_block
from benchmarks.support.peers import PEERS, export_plain_onnx
from cgan_base.hardware import get_cpu_count
from cgan_data.images.transforms import to_pixels
from cgan_serve import Sampler

CPU_COUNT = get_cpu_count()
THREAD_LAYOUTS = sorted({(1, CPU_COUNT), (CPU_COUNT, 1)})  # (workers, intra-op threads per worker)


@dataclass
class Candidate:
    """One route at one setting. Each of `worker_count` threads calls `call`, which generates `batch_size` images."""

    route: str
    setting: str
    call: Callable[[], object]
    batch_size: int
    worker_count: int
    error: int
    """The maximum pixel difference from PyTorch, in grey levels."""

    def measure_rate(self, pool, seconds):
        def run_worker(_):
            start_time, call_count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start_time) < seconds:
                self.call()
                call_count += 1
            return call_count * self.batch_size / elapsed

        time.sleep(0.1)  # Lets the previous route's threads stop spinning.
        # One worker runs on this thread: each calling thread starts an OpenMP team, and idle teams slow the active one.
        return run_worker(0) if self.worker_count == 1 else sum(pool.map(run_worker, range(self.worker_count)))


def measure_max_error(spec, generator, run, batch_size):
    """Return the maximum difference between `run` and PyTorch over all classes, in grey levels."""
    z, label = spec.make_inputs(-(-CLASS_COUNT // batch_size) * batch_size)
    actual = [to_pixels(run(z[i : i + batch_size], label[i : i + batch_size])) for i in range(0, len(z), batch_size)]
    expected = to_pixels(generator(torch.from_numpy(z), torch.from_numpy(label)).numpy())
    return int(np.abs(np.concatenate(actual).astype(int) - expected).max())


def tune_peer(route, settings, spec, generator, onnx_path, pool, seconds):
    """Return the peer's fastest candidate per workload, and its images per second at each of `settings`."""
    best, rates = {}, {}
    for worker_count, thread_count, batch_size in settings:
        example_inputs = spec.make_inputs(batch_size)
        run = PEERS[route](generator, onnx_path, example_inputs, worker_count, thread_count)
        setting = f"batch {batch_size}, {worker_count} x {thread_count} threads"
        candidate = Candidate(route, setting, partial(run, *example_inputs), batch_size, worker_count, error=0)
        candidate.measure_rate(pool, seconds / 10)
        rate = rates[worker_count, thread_count, batch_size] = candidate.measure_rate(pool, seconds / 2)
        print(f"  {route}, {setting}: {rate:,.1f}", file=sys.stderr, flush=True)
        for workload in ["throughput", "one image"] if batch_size == worker_count == 1 else ["throughput"]:
            if workload not in best or rate > best[workload][0]:
                best[workload] = rate, candidate, run
    for _, candidate, run in best.values():
        candidate.error = measure_max_error(spec, generator, run, candidate.batch_size)
    return {workload: candidate for workload, (_, candidate, _) in best.items()}, rates


def tune_peers(spec, *tuning_arguments):
    """Return each peer's fastest candidate per workload.

    Compilation is slow, so torch.compile tries only batch size 1 and eager PyTorch's fastest batch size per layout.
    """
    all_settings = [(*layout, batch_size) for layout in THREAD_LAYOUTS for batch_size in spec.batch_sizes]
    compile_settings, routes = all_settings, []
    for route in PEERS:
        settings = compile_settings if route == "torch.compile" else all_settings
        candidates, rates = tune_peer(route, settings, spec, *tuning_arguments)
        fastest_settings = (
            max((setting for setting in rates if setting[:2] == layout), key=rates.get) for layout in THREAD_LAYOUTS
        )
        compile_settings = sorted({(1, CPU_COUNT, 1), *fastest_settings})
        routes.append(candidates)
    return routes


def make_cgan_candidates(spec, generator, path, pool, seconds):
    def make_candidate(sampler, count):
        def sample(conditions, **options):
            if sampler.metadata.condition:
                return sampler.sample(inputs=conditions, **options)
            return sampler.sample(conditions, **options)

        labels = spec.make_conditions(count)
        error = measure_max_error(spec, generator, lambda z, label: sample(label, z=z), min(count, 2 * CLASS_COUNT))
        return Candidate("cgan", f"sample of {count}", lambda: sample(labels, seed=0), count, 1, error)

    default_sampler, single_sampler = (
        Sampler(spec.export(generator, path, single=single).path) for single in (False, True)
    )
    # Size the request to a multiple of one batch per worker that takes about half a second.
    size_multiple = CPU_COUNT * default_sampler.executor.batch_size
    trial_rate = make_candidate(default_sampler, size_multiple).measure_rate(pool, seconds / 10)
    request_size = size_multiple * min(max(round(trial_rate / 2 / size_multiple), 1), 1024 // size_multiple)
    return {
        "throughput": make_candidate(default_sampler, request_size),
        "one image": make_candidate(single_sampler, 1),
        "one image, default export": make_candidate(default_sampler, 1),
    }


def benchmark_generator(name, round_count, seconds):
    spec = GENERATOR_SPECS[name]
    generator = spec.build()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(CPU_COUNT) as pool:
        plain_path = str(Path(directory, "plain.onnx"))
        export_plain_onnx(generator, plain_path, spec.make_inputs(4))
        routes = tune_peers(spec, generator, plain_path, pool, seconds)
        routes.append(make_cgan_candidates(spec, generator, Path(directory, "cgan.onnx"), pool, seconds))
        for workload, duration in (("throughput", seconds), ("one image", seconds / 3)):
            candidates = [route[workload] for route in routes]
            if workload == "one image":
                candidates[-1:] = [
                    routes[-1]["one image, default export"],
                    replace(candidates[-1], route="cgan --single"),
                ]
            for candidate in candidates:
                candidate.measure_rate(pool, duration / 10)
            round_rates = [
                [candidate.measure_rate(pool, duration) for candidate in candidates] for _ in range(round_count)
            ]
            rows = [
                {
                    "route": candidate.route,
                    "setting": candidate.setting,
                    "error": candidate.error,
                    "rate": statistics.median(rates),
                    "rounds": rates,
                }
                for candidate, rates in zip(candidates, zip(*round_rates, strict=True), strict=True)
            ]
            fastest_peer_rate = max(row["rate"] for row in rows[: len(PEERS)] if row["error"] <= 1)
            yield {
                "generator": name,
                "workload": workload,
                "routes": rows,
                "ratio": rows[-1]["rate"] / fastest_peer_rate,
            }


def print_result(result):
    print(f"\n{result['generator']}, {result['workload']}\n")
    print_header("Route", "Best setting", "Images per second", "Range", "Maximum error, grey levels")
    for row in result["routes"]:
        rate_range = f"{min(row['rounds']):,.1f} to {max(row['rounds']):,.1f}"
        print_row(row["route"], row["setting"], f"{row['rate']:,.1f}", rate_range, row["error"])
    print(f"\ncgan: {result['ratio']:.2f}x the fastest peer within one grey level", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("generators", nargs="*", help=f"by default all of {', '.join(GENERATOR_SPECS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="the duration of one route's measurement in one round"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--docs", action="store_true", help="write the results into the docs' tables and chart")
    options = parser.parse_args()
    if unknown_names := set(options.generators) - GENERATOR_SPECS.keys():
        parser.error(f"unknown generators: {', '.join(unknown_names)}")
    silence_warnings()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime", "openvino"))
    print(machine := f"Measured on {CPU_COUNT} cores ({torch.cpu.get_capabilities()['cpu_name']}), with {versions}.")
    if options.docs and options.generators and read_block(speed_docs.PAGE, "machine") != machine:
        parser.error("the docs' other rows are from another machine or other versions, so --docs needs every generator")
    results = []
    for name in options.generators or GENERATOR_SPECS:
        for result in benchmark_generator(name, options.rounds, options.seconds):
            print_result(result)
            results.append(result)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    if options.docs:
        speed_docs.write_results(results, machine)
    if any(result["routes"][-1]["error"] > 1 for result in results):
        sys.exit("cgan differs from PyTorch by more than one grey level")


if __name__ == "__main__":
    main()
