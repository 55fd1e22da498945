"""Compare `cgan serve` with LitServe, using wrk on the loopback interface and one PNG per request.

LitServe runs both the plain ONNX export and cgan's model file; the latter isolates the difference between the servers.
It tries every setting at each connection count. Its fastest setting then alternates with cgan for several rounds, and
the servers that are not being measured are suspended.
"""

import json
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from urllib.request import Request, urlopen

from PIL import Image

from benchmarks.support.commands import make_parser, silence_warnings
from benchmarks.support.generators import CLASS_COUNT, GENERATOR_SPECS, Z_DIM
from benchmarks.support.markdown import print_header, print_row
from benchmarks.support.peers import export_plain_onnx
from benchmarks.support.servers import start_cgan_server, start_server
from cgan_base.hardware import get_cpu_count
from cgan_export import export

CPU_COUNT = get_cpu_count()
CONNECTION_COUNTS = (1, 32, 256)
LITSERVE_SETTINGS = [  # (workers, threads per worker, batch size, batch timeout in seconds, use the ZeroMQ queue)
    (1, CPU_COUNT, 1, 0, 1),
    (1, CPU_COUNT, 16, 0.002, 1),
    (CPU_COUNT, 1, 1, 0, 1),
    (CPU_COUNT, 1, 6, 0.002, 1),
    (CPU_COUNT, 1, 12, 0.005, 1),
    (CPU_COUNT, 1, 12, 0.005, 0),
    (CPU_COUNT, 1, 48, 0.01, 1),
]
REQUEST_BODY = '{"label": 3}'
WRK_SCRIPT = f"""
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", '{REQUEST_BODY}', "application/json"
function done(summary, latency)
  local e = summary.errors
  print(string.format('[%f, %f, %f, %d]', summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def run_load_test(server, path, script_path, connection_count, seconds):
    """Resume `server`, run wrk, and suspend it. Return the requests per second and the p50 and p99 latency in ms."""
    server.send_signal(signal.SIGCONT)
    command = [
        "wrk",
        "-t1",
        f"-c{connection_count}",
        f"-d{seconds}s",
        "--timeout=60s",
        "-s",
        script_path,
        server.url + path,
    ]
    *metrics, error_count = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    # This request drains the queue: it is answered after those that wrk left pending.
    with urlopen(Request(server.url + path, REQUEST_BODY.encode(), {"Content-Type": "application/json"})) as response:
        if error_count or Image.open(BytesIO(response.read())).format != "PNG":
            sys.exit(f"{server.process.args}: {error_count} requests failed")
    server.send_signal(signal.SIGSTOP)
    return metrics


def start_litserve(model, setting):
    options = map("--{}={}".format, ("workers", "threads", "batch", "wait", "fast-queue"), setting)
    return start_server(
        [sys.executable, Path(__file__).parent / "support/litserve_peer.py", model, *options], "/health"
    )


def find_best_settings(model, script_path, seconds):
    rates = {connection_count: {} for connection_count in CONNECTION_COUNTS}
    for setting in LITSERVE_SETTINGS:
        with start_litserve(model, setting) as server:
            for connection_count in CONNECTION_COUNTS:
                rates[connection_count][setting] = run_load_test(
                    server, "/predict", script_path, connection_count, seconds
                )[0]
        print(f"  {model.name} {setting}:", *(f"{rate[setting]:,.0f}" for rate in rates.values()), file=sys.stderr)
    return {connection_count: max(rate, key=rate.get) for connection_count, rate in rates.items()}


def benchmark_generator(name, directory, round_count, seconds):
    generator, script_path = GENERATOR_SPECS[name].build(), directory / "post.lua"
    model_paths = {"LitServe, plain export": directory / "plain.onnx", "LitServe, cgan's file": directory / "cgan.onnx"}
    export_plain_onnx(generator, directory / "plain.onnx", GENERATOR_SPECS[name].make_inputs(4))
    export(generator, directory / "cgan.onnx", z_dim=Z_DIM, classes=CLASS_COUNT)
    script_path.write_text(WRK_SCRIPT)
    best_settings = {
        route: find_best_settings(model, script_path, max(seconds // 2, 1)) for route, model in model_paths.items()
    }
    print(f"\n{name}\n")
    print_header("Connections", "Route", "Requests per second", "p50, ms", "p99, ms", "Speedup of cgan", "Setting")
    for connection_count in CONNECTION_COUNTS:
        with ExitStack() as stack:
            routes = {
                route: (stack.enter_context(start_litserve(model, best_settings[route][connection_count])), "/predict")
                for route, model in model_paths.items()
            }
            routes["cgan serve"] = (
                stack.enter_context(start_cgan_server(directory / "cgan.onnx")),
                "/v1/models/model/sample",
            )
            _, *runs = [
                {
                    route: run_load_test(*target, script_path, connection_count, duration)
                    for route, target in routes.items()
                }
                for duration in [1, *[seconds] * round_count]
            ]
        medians = {route: [statistics.median(run[route][i] for run in runs) for i in range(3)] for route in routes}
        for route, (rate, p50, p99) in medians.items():
            ratio, setting = (
                medians["cgan serve"][0] / rate,
                best_settings[route][connection_count] if route in best_settings else "",
            )
            print_row(connection_count, route, f"{rate:,.0f}", f"{p50:.1f}", f"{p99:.1f}", f"{ratio:.2f}x", setting)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("generators", nargs="*", default=["sngan-32", "narrow-32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=4, help="the duration of one route's measurement in one round")
    options = parser.parse_args()
    silence_warnings()
    print(
        f"{CPU_COUNT} cores;", ", ".join(f"{name} {version(name)}" for name in ("litserve", "uvicorn", "onnxruntime"))
    )
    for name in options.generators:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_generator(name, Path(directory), options.rounds, options.seconds)


if __name__ == "__main__":
    main()
