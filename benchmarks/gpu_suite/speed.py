"""Compare cgan with fp16 peers on a GPU, from labels in host memory to uint8 images in host memory.

Each generator is compiled in its own process, in parallel. After all have compiled, they are measured one at a time.
"""

import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from torch import nn

from benchmarks.gpu_suite.timing import REQUEST_SIZES, measure_seconds
from benchmarks.support.commands import make_parser, silence_warnings
from benchmarks.support.generators import GENERATOR_SPECS
from benchmarks.support.markdown import print_header, print_row
from benchmarks.support.peers import export_plain_onnx
from cgan_serve import Sampler
from cgan_serve.runtime.session import open_session
from tests.support.networks import compute_psnr

PEER_BATCH_SIZES = {
    "sngan-32": (2048, 512),
    "narrow-32": (8192, 2048),
    "sngan-128": (256, 64),
    "bundled-28": (16384, 4096),
}
CHECKED_IMAGE_COUNT = 10


class ToPixels(nn.Module):
    """Converts a peer's output to uint8 on the device, as cgan does, so that both copy the same number of bytes."""

    def __init__(self, generator, dtype):
        super().__init__()
        self.generator, self.dtype = copy.deepcopy(generator).to(dtype), dtype

    def forward(self, z, label):
        images = self.generator(z.to(self.dtype), label).float()
        return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


class TorchPeer:
    """An optimized PyTorch baseline that draws noise on the device and replays two CUDA graphs on two streams.

    Copies therefore overlap with kernels. The result stays in pinned memory that PyTorch reuses, whereas cgan copies
    it to a new array.
    """

    def __init__(self, network, z_dim, batch_size):
        self._network, self._batch_size, self._slots = network, batch_size, []
        for _ in range(2):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                z = torch.randn(batch_size, z_dim, device="cuda")
                label = torch.zeros(batch_size, dtype=torch.int64, device="cuda")
                for _ in range(2):
                    network(z, label)
            with torch.cuda.graph(graph, stream=stream):
                images = network(z, label)
            self._slots.append((stream, graph, z, label, images))

    def __call__(self, labels, z=None):
        size, labels = self._batch_size, torch.from_numpy(labels).pin_memory()
        result = torch.empty(len(labels), *self._slots[0][4].shape[1:], dtype=torch.uint8, pin_memory=True)
        for index, start in enumerate(range(0, len(labels), size)):
            stream, graph, device_z, device_label, images = self._slots[index % 2]
            batch_slice, count = slice(start, start + size), min(size, len(labels) - start)
            with torch.cuda.stream(stream):
                device_z.normal_() if z is None else device_z[:count].copy_(torch.from_numpy(z[batch_slice]))
                device_label[:count].copy_(labels[batch_slice], non_blocking=True)
                graph.replay()
                result[batch_slice].copy_(images[:count], non_blocking=True)
        torch.cuda.synchronize()
        return result.numpy()


def make_onnxruntime_peer(path, spec, batch_size, prefer_nhwc):
    """Return a runner for the plain export. Its noise is precomputed, so it is not timed."""
    session = open_session(path.read_bytes(), path.name, cuda={"prefer_nhwc": prefer_nhwc})
    batch_z = spec.make_inputs(batch_size)[0]

    def run(labels, z=None):
        batches = np.split(labels, range(batch_size, len(labels), batch_size))
        results = [session.run(None, {"z": batch_z if z is None else z, "label": batch})[0] for batch in batches]
        return results if z is None else results[0]

    return run


def build_routes(name, generator, directory):
    """Return, for each route, its variants by their settings. A variant is called with (labels, z=None)."""
    spec, sizes = GENERATOR_SPECS[name], PEER_BATCH_SIZES[name]
    path = spec.export(generator, directory / "model.onnx", target="cuda", device="cpu", threads=2).path
    sampler = Sampler(path)
    routes = {"cgan": {f"batch {sampler.executor.batch_size}": sampler.sample}}
    module = ToPixels(generator, torch.float16).eval()
    export_plain_onnx(module, directory / "plain.onnx", spec.make_inputs(4))
    routes["onnxruntime"] = {
        f"batch {sizes[1]}, prefer_nhwc={flag}": make_onnxruntime_peer(directory / "plain.onnx", spec, sizes[1], flag)
        for flag in "01"
    }
    module = module.to("cuda", memory_format=torch.channels_last)
    routes["PyTorch with CUDA graphs"] = {f"batch {sizes[1]}": TorchPeer(module, spec.z_dim, sizes[1])}
    routes["torch.compile with CUDA graphs"] = compiled = {}
    for mode, size in [("default", sizes[0]), ("default", sizes[1]), ("max-autotune-no-cudagraphs", sizes[1])]:
        network = torch.compile(module, mode=mode, dynamic=False)
        compiled[f"batch {size}, {mode.removesuffix('-no-cudagraphs')}"] = TorchPeer(network, spec.z_dim, size)
    return routes


def print_comparison(name, generator, routes):
    spec = GENERATOR_SPECS[name]
    labels = spec.make_conditions(REQUEST_SIZES[name])
    best_settings = {}
    for route, variants in routes.items():
        seconds = {key: measure_seconds(partial(run, labels[: len(labels) // 4]), 0) for key, run in variants.items()}
        best_settings[route] = min(seconds, key=seconds.get)
    calls = {route: partial(routes[route][setting], labels) for route, setting in best_settings.items()}
    # The two fastest routes alternate, so that a change in the GPU's clock affects both.
    fastest_routes = ("cgan", "torch.compile with CUDA graphs")
    rounds = [{route: measure_seconds(calls[route], 0.4) for route in fastest_routes} for _ in range(3)]
    seconds = {
        route: statistics.median(times[route] for times in rounds)
        if route in fastest_routes
        else measure_seconds(call, 0)
        for route, call in calls.items()
    }
    z, checked_labels = spec.make_inputs(CHECKED_IMAGE_COUNT)
    expected = ToPixels(generator, torch.float32)(torch.from_numpy(z), torch.from_numpy(checked_labels)).numpy()
    print(f"\n{name}, {len(labels):,} images per call\n")
    print_header("Route", "Setting", "Images per second", "Speedup of cgan", "PSNR", "One image, ms")
    for route, setting in best_settings.items():
        run = routes[route][setting]
        latency = f"{1000 * measure_seconds(partial(run, labels[:1]), 0.2):.3f}" if route == "cgan" else ""
        rate, ratio = len(labels) / seconds[route], seconds[route] / seconds["cgan"]
        psnr = compute_psnr(run(checked_labels, z=z), expected)
        print_row(route, setting, f"{rate:,.0f}", f"{ratio:.2f}x", f"{psnr:.0f} dB", latency)


def benchmark_generator(name, barrier, lock):
    silence_warnings()
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = torch._inductor.config.freezing = True
    torch._inductor.config.autotune_num_choices_displayed = 0
    torch._inductor.config.max_autotune_report_choices_stats = False
    generator = GENERATOR_SPECS[name].build()
    try:
        with tempfile.TemporaryDirectory() as directory:
            routes = build_routes(name, generator, Path(directory))
    finally:
        barrier.wait()
    with lock:
        print_comparison(name, generator, routes)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("generators", nargs="*", default=list(REQUEST_SIZES))
    names, context = parser.parse_args().generators, multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(os.cpu_count() // len(names), 1)))
    with context.Manager() as manager:
        barrier, lock = manager.Barrier(len(names)), manager.Lock()
        processes = [context.Process(target=benchmark_generator, args=(name, barrier, lock)) for name in names]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
