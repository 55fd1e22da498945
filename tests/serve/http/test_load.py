"""Concurrent, large and stalled requests. The tests check order and counts, never speed."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO

import numpy as np
import psutil
import pytest

from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference
from tests.support.serving import parse_npy_response, read_all, wait_until

SAMPLE_PATH = "/v1/models/demo/sample"
LARGE_IMAGE_COUNT = 300_000
"""A request for this many images is still running when the test has image_count its other requests."""


def get_large_request_path(count):
    return f"{SAMPLE_PATH}?n={count}&format=npz&seed=1"


def start_large_request(server, count=LARGE_IMAGE_COUNT):
    initial_count = server.metric("cgan_queue_requests")
    connection = server.begin(get_large_request_path(count))
    wait_until(lambda: server.metric("cgan_queue_requests") > initial_count)
    return connection


def test_concurrent_requests_each_get_their_own_images(server, sampler):
    samplers = {"model": sampler, "demo": Sampler()}

    def request_images(seed):
        random = np.random.default_rng(seed)
        name, labels = str(random.choice(list(samplers))), random.integers(0, 3, random.choice([1, 2, 5, 130]))
        if seed % 3 == 0:
            z = random.standard_normal((len(labels), samplers[name].metadata.z_dim))
            inputs = [
                {"name": "label", "datatype": "INT64", "shape": labels.shape, "data": labels.tolist()},
                {"name": "z", "datatype": "FP64", "shape": z.shape, "data": z.tolist()},
            ]
            (output,) = server.post(f"/v2/models/{name}/infer", json={"inputs": inputs}).json()["outputs"]
            return np.reshape(output["data"], output["shape"]), name, labels, {"z": z}
        options = {"seed": seed, "start": seed % 7, "truncation": 0.5 if seed % 2 else None}
        parameters = options | {"label": labels.tolist(), "format": "npy"}
        return parse_npy_response(server.post(f"/v1/models/{name}/sample", json=parameters)), name, labels, options

    with ThreadPoolExecutor(24) as pool:
        for images, name, labels, options in list(pool.map(request_images, range(200))):
            assert get_max_pixel_difference(images, samplers[name].sample(labels, **options)) <= 1


def test_simultaneous_requests_share_batches(serve):
    server, sampler = serve("--threads", 1), Sampler()
    server.process.send_signal(signal.SIGSTOP)
    connections = [server.begin(f"{SAMPLE_PATH}?format=npy&seed={seed}&label={seed % 10}") for seed in range(100)]
    server.process.send_signal(signal.SIGCONT)
    for seed, connection in enumerate(connections):
        image = np.load(BytesIO(read_all(connection).partition(b"\r\n\r\n")[2]))
        assert get_max_pixel_difference(image, sampler.sample(seed % 10, seed=seed)) <= 1
    assert server.metric("cgan_images_total") == 100 and server.metric("cgan_batches_total") < 75


def test_large_request_does_not_block_others_and_is_cancelled_on_disconnect(serve, model):
    server = serve("demo", model, "--max-images", LARGE_IMAGE_COUNT, "--threads", 1)
    with start_large_request(server):
        assert (
            server.get(SAMPLE_PATH).ok and server.get("/v1/models/model/sample").ok and server.get("/v2/health/live").ok
        )
    wait_until(lambda: server.metric("cgan_requests_total", status="499") == 1)
    assert server.get(SAMPLE_PATH).ok
    image_count = server.metric("cgan_images_total")
    assert server.get(SAMPLE_PATH).ok and server.metric("cgan_images_total") == image_count + 1 < LARGE_IMAGE_COUNT
    assert server.metric("cgan_queue_bytes") == server.metric("cgan_queue_requests") == 0


def test_full_queue_returns_503_and_recovers(serve):
    server = serve("--max-images", LARGE_IMAGE_COUNT, "--max-queue", 1)
    with start_large_request(server):
        rejected = server.get(SAMPLE_PATH)
        assert rejected.status_code == 503 and rejected.headers["Retry-After"] == "1" and "queue" in rejected.text
        assert server.get("/v2/health/ready").ok
    wait_until(lambda: server.get(SAMPLE_PATH).ok)


def test_memory_limit_keeps_capacity_for_small_requests(serve):
    server = serve("--max-images", 10**6)
    with start_large_request(server):
        rejected = server.get(get_large_request_path(100_000))
        assert rejected.status_code == 503 and "memory" in rejected.text and server.get(SAMPLE_PATH).ok
    rejected = server.get(get_large_request_path(10**6))
    assert rejected.status_code == 413 and "256 MiB" in rejected.text
    assert "32 MiB" in server.post("/v2/models/demo/infer", data=(bytes(2**20) for _ in range(33))).text


def test_stalled_clients_are_disconnected_and_their_memory_is_released(serve):
    server = serve("--client-timeout", 1, "--max-images", 20_000)
    idle_client, partial_headers = server.send(b""), server.send(b"GET / HTTP/1.1\r\nHo")
    partial_body = server.send(
        f"POST {SAMPLE_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
    )
    stalled_reader = start_large_request(server, 20_000)
    assert read_all(idle_client) == read_all(partial_headers) == b"" and read_all(partial_body).startswith(
        b"HTTP/1.1 408"
    )
    wait_until(lambda: server.metric("cgan_queue_bytes") == 0)
    # The client timeout does not count the time that generating the images takes.
    partial_response = read_all(stalled_reader)
    assert partial_response.startswith(b"HTTP/1.1 200") and len(partial_response) < 20_000 * 28 * 28
    assert b"64 KiB" in read_all(server.send(b"GET / HTTP/1.1\r\nA: " + b"a" * 2**16))
    assert b"not valid HTTP" in read_all(server.send(b"hello\r\n\r\n"))


def test_pipelined_requests_are_answered_in_order(server):
    def format_request(seed, connection="keep-alive"):
        body = json.dumps({"seed": seed, "format": "npy"}) + " " * (5000 if seed % 7 == 0 else 0)
        head = f"POST /v1/models/model/sample HTTP/1.1\r\nHost: localhost\r\nConnection: {connection}"
        return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    responses = read_all(server.send(b"".join([*map(format_request, range(60)), format_request(60, "close")])))
    assert list(map(int, re.findall(rb"cgan-seed: (\d+)", responses))) == list(range(61))
    assert server.metric("cgan_queue_bytes") == 0


def test_pipelined_requests_stay_within_the_memory_limit(serve):
    server = serve("--max-memory", 16, "--threads", 1)
    process, probe = psutil.Process(server.process.pid), b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
    initial_bytes = process.memory_info().rss
    with ExitStack() as stack:
        # These clients read nothing, and fill their send buffers.
        for _ in range(40):
            connection = stack.enter_context(server.send(b""))
            connection.setblocking(False)
            connection.send(probe * 50_000)
        wait_until(lambda: server.metric("cgan_requests_total", route="live") > 2000)
        assert 0 < server.metric("cgan_queue_bytes") <= 2 * 2**20 and server.get(SAMPLE_PATH).ok
        assert process.memory_info().rss - initial_bytes < 16 * 2**20
    wait_until(lambda: server.metric("cgan_queue_bytes") == 0)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_lets_accepted_requests_finish(serve, signal_number):
    server = serve()
    connection = start_large_request(server, 10_000)
    server.process.send_signal(signal_number)
    assert len(np.load(BytesIO(read_all(connection).partition(b"\r\n\r\n")[2]))["images"]) == 10_000
    assert server.process.wait(60) == 0


def test_requests_get_503_after_shutdown_timeout(serve):
    server = serve("--max-images", LARGE_IMAGE_COUNT, "--shutdown-timeout", 0, "--threads", 1)
    connection = start_large_request(server)
    server.process.terminate()
    assert read_all(connection).startswith(b"HTTP/1.1 503") and server.process.wait(60) == 0
