"""Overload `cgan serve` with ten times its capacity, verify every response, and report the server's memory.

The load is open-loop: requests are sent on a fixed schedule, regardless of the responses. One request in 50 is for 16
images, and the others are for one PNG.
"""

import asyncio
import gc
import resource
import sys
import tempfile
import time
from collections import Counter, deque
from io import BytesIO
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import uvloop
from PIL import Image

from benchmarks.support.commands import make_parser
from benchmarks.support.generators import CLASS_COUNT, GENERATOR_SPECS, REFERENCE_WIDTHS, Z_DIM
from benchmarks.support.markdown import print_header, print_row
from benchmarks.support.servers import start_cgan_server
from cgan_export import export
from cgan_serve import Sampler
from cgan_serve.benchmark import time_sampler

OVERLOAD_FACTOR, CASE_COUNT, REPORT_COUNT = 10, 1000, 10


def generate_cases(sampler):
    """Yield each request's query string, expected `cgan-labels` header and expected images."""
    for seed in range(CASE_COUNT):
        image_count, label = 16 if seed % 50 == 0 else 1, seed % CLASS_COUNT
        query = f"label={label}&seed={seed}&n={image_count}&format={'png' if image_count == 1 else 'npy'}"
        yield (
            query,
            ",".join([str(label)] * image_count),
            sampler.sample([label] * image_count, seed=seed).astype(np.int16),
        )


def get_resident_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1000


async def send_request(idle_connections, port, query, labels, expected):
    """Send one request and return its outcome: "correct", "wrong", "rejected", a status line or an exception name.

    This uses raw streams, because an HTTP library takes longer per request than the server takes to reject one.
    """
    try:
        reader, writer = (
            idle_connections.popleft() if idle_connections else await asyncio.open_connection("127.0.0.1", port)
        )
        writer.write(f"GET /v1/models/model/sample?{query} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers["content-length"]))
    except (OSError, EOFError) as error:
        return type(error).__name__
    idle_connections.append((reader, writer))
    if " 200 " not in status:
        return "rejected" if " 503 " in status and "retry-after" in headers else status
    images = np.load(BytesIO(body)) if len(expected) > 1 else np.asarray(Image.open(BytesIO(body)))
    return "correct" if headers["cgan-labels"] == labels and np.abs(images - expected).max() <= 1 else "wrong"


async def run_soak_test(server, cases, rate, seconds):
    outcomes, idle_connections, report_count, port = Counter(), deque(), 0, urlsplit(server.url).port

    async def record_outcome(case):
        result = await send_request(idle_connections, port, *case)
        outcomes[result] += 1

    print_header("Seconds", "Responses per second", "Correct", "Rejected", "Memory, MB")
    async with asyncio.TaskGroup() as tasks:
        start_time = time.monotonic()
        for sent_count in count():
            if (elapsed := time.monotonic() - start_time) < sent_count / rate:
                await asyncio.sleep(0.005)
            tasks.create_task(record_outcome(cases[sent_count % CASE_COUNT]))
            if elapsed >= seconds * (report_count + 1) / REPORT_COUNT:
                memory = get_resident_mb(server.process.pid)
                row = elapsed, outcomes.total() / elapsed, outcomes["correct"], outcomes["rejected"], memory
                print_row(*(f"{value:,.0f}" for value in row))
                if (report_count := report_count + 1) == REPORT_COUNT:
                    break
    return outcomes


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--generator", choices=REFERENCE_WIDTHS, default="sngan-32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = export(
            GENERATOR_SPECS[options.generator].build(), Path(directory, "m.onnx"), z_dim=Z_DIM, classes=CLASS_COUNT
        ).path
        sampler = Sampler(model)
        cases = list(generate_cases(sampler))
        capacity = time_sampler(sampler, 96, 3).images_per_second / np.mean([len(case[2]) for case in cases])
        print(f"The sampler alone could answer {capacity:,.0f} of these requests per second.\n")
        gc.freeze()
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        with start_cgan_server(model) as server:
            outcomes = uvloop.run(run_soak_test(server, cases, OVERLOAD_FACTOR * capacity, options.minutes * 60))
    print(f"\n{dict(outcomes)}")
    if outcomes.keys() != {"correct", "rejected"}:
        sys.exit("Some requests were neither answered correctly nor rejected with status 503, or none was rejected.")


if __name__ == "__main__":
    main()
