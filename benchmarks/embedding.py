"""Compare libcgan with Python's `Sampler`, on the same version of ONNX Runtime.

python benchmarks/embedding.py PATH/TO/cgan-sample
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import onnxruntime

from benchmarks.support.commands import make_parser
from benchmarks.support.generators import CLASS_COUNT, GENERATOR_SPECS, REFERENCE_WIDTHS, Z_DIM
from benchmarks.support.markdown import print_header, print_row
from cgan_export import export
from cgan_serve import Sampler
from cgan_serve.benchmark import time_sampler

RUNTIME_PATH = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
REQUEST_SIZES = {"bundled": 1024, "narrow-32": 1024, "sngan-32": 96, "sngan-128": 24}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("program", help="the path of cgan-sample")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()

    def run_program(model, count, *arguments):
        return subprocess.check_output(
            [options.program, model, "--runtime", RUNTIME_PATH, "-n", str(count), *arguments]
        )

    def measure_medians(model, sampler, count, metric):
        """Return the medians of `metric` in C++ and in Python, over alternating rounds of `count` images per call."""
        cpp_values, python_values = [], []
        for _ in range(options.rounds):
            cpp_values.append(json.loads(run_program(model, count, "--bench", str(options.seconds)))[metric])
            python_values.append(getattr(time_sampler(sampler, count, options.seconds), metric))
        return statistics.median(cpp_values), statistics.median(python_values)

    print_header("Model", "Throughput speedup", "Single-image speedup", "Single-image p50 latency in C++, ms")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "bundled").write_bytes(Sampler().model.content)
        for name, request_size in REQUEST_SIZES.items():
            if name in REFERENCE_WIDTHS:
                export(GENERATOR_SPECS[name].build(), Path(directory, f"{name}.onnx"), z_dim=Z_DIM, classes=CLASS_COUNT)
            model = next(Path(directory).glob(f"{name}*"))
            sampler = Sampler(model)
            cpp_rate, python_rate = measure_medians(model, sampler, request_size, "images_per_second")
            cpp_ms, python_ms = measure_medians(model, sampler, 1, "p50_ms")
            print_row(name, f"{cpp_rate / python_rate:.1f}x", f"{python_ms / cpp_ms:.1f}x", f"{cpp_ms:.2f}")

        times_ms = []
        for _ in range(21):
            start_time = time.perf_counter()
            run_program(Path(directory, "bundled"), 1, "-o", Path(directory, "out.npy"), "--force")
            times_ms.append(1000 * (time.perf_counter() - start_time))
    print(
        f"\nProcess time for one bundled image: median {statistics.median(times_ms):.0f} ms, max {max(times_ms):.0f} ms"
    )


if __name__ == "__main__":
    main()
