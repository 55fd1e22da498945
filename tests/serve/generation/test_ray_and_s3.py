"""A real local Ray cluster, and an S3-compatible server on loopback."""

import gc
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import boto3
import psutil
import pytest

from cgan_serve import Manifest, generate
from cgan_serve.generation import ray_backend
from cgan_serve.generation.output import stores
from tests.support.networks import read_directory_files
from tests.support.serving import wait_until

CGAN = Path(sys.executable).with_name("cgan")

# Starting Ray takes seconds, so one cluster runs the command twice: on a logical GPU, and then on the CPUs.
RAY_DRIVER = """
import sys
from pathlib import Path
from unittest.mock import patch

from cgan_cli.main import app, main
from cgan_serve import Sampler
from cgan_serve.generation import ray_backend

log_path, gpu_output, model, photos, classifier = sys.argv[-5:]
del sys.argv[-5:]

class LogicalGpuWorker:
    def __init__(self, arguments_ref):
        self.worker = ray_backend._Worker(arguments_ref)

    def __call__(self, batch):
        import ray

        def open_cpu_sampler(model, device, threads):
            Path(log_path).write_text(f"{device} {len(ray.get_gpu_ids())} {threads}")
            return Sampler(model, "cpu", threads)

        with patch.object(ray_backend, "Sampler", open_cpu_sampler):
            return self.worker(batch)

with ray_backend._connect_to_ray("local") as ray:
    print(int(ray.cluster_resources()["CPU"]), flush=True)
    with patch.object(ray_backend, "_Worker", LogicalGpuWorker):
        options = "--include-real --min-confidence 0.4 --part-size 10 --format npz --seed 1 --ray local --device cuda"
        paths = [model, "-o", gpu_output, "--balance", photos, "--classifier", classifier]
        app(["generate", *paths, *options.split()], standalone_mode=False)
    sys.stdout.flush()
    main()
"""


def test_ray_matches_single_process_on_logical_gpu_and_after_worker_kill(
    photo_model, photos, classifier, tmp_path, monkeypatch
):
    arguments = ["generate", "demo", "-n", "30000", "--part-size", "1500", "--format", "parquet", "--seed", "1", "-o"]
    out, worker_log = tmp_path / "out", tmp_path / "worker.log"
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # `make test` empties it, and Ray then allows no GPU.
    monkeypatch.setenv("RAY_worker_niceness", "0")  # At Ray's default of 15, other tests' processes starve the workers.
    with ExitStack() as stack:
        command = [sys.executable, "-c", RAY_DRIVER, *arguments, out, "--ray", "local", worker_log, tmp_path / "gpu"]
        command += [photo_model, photos, classifier]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        core_count = process.stdout.readline().strip()
        assert "on cuda" in process.stdout.readline(), process.stderr.read()
        assert worker_log.read_text() == f"cuda 1 {core_count}"

        def find_writer_processes():
            assert process.poll() is None, process.stderr.read()
            try:
                children = psutil.Process(process.pid).children(recursive=True)
                return [child for child in children if any("draft" in file.path for file in child.open_files())]
            except psutil.NoSuchProcess:
                return []

        wait_until(
            lambda: len(find_writer_processes()) >= min(2, psutil.cpu_count()) and list(out.glob(".cgan-*.done-*"))
        )
        listen_addresses = [
            connection.laddr.ip
            for child in psutil.Process(process.pid).children(recursive=True)
            for connection in child.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        ]
        wait_until(find_writer_processes)[0].kill()
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors
    assert listen_addresses and all(address.endswith("127.0.0.1") for address in listen_addresses), listen_addresses
    generate("demo", tmp_path / "single", n=30000, part_size=1500, format="parquet", seed=1)
    assert read_directory_files(out) == read_directory_files(tmp_path / "single")
    options = {"balance": photos, "include_real": True, "classifier": classifier, "min_confidence": 0.4}
    generate(photo_model, tmp_path / "cpu", part_size=10, format="npz", seed=1, **options)
    assert read_directory_files(tmp_path / "gpu") == read_directory_files(tmp_path / "cpu")


def test_a_ray_error_names_the_workers_exception():
    lines = [
        "Traceback (most recent call last):",
        "OSError: [Errno 28] No space left on device",
        "ray.exceptions.UserCodeException: UDF failed to process a data block.",
        "To change retry attempts, configure the context.",
    ]
    assert ray_backend._extract_cause("\n".join(lines)) == "[Errno 28] No space left on device"
    assert ray_backend._extract_cause("The actor died.\n") == "The actor died."


@pytest.fixture(scope="module")
def s3_server():
    with socket.create_server(("127.0.0.1", 0)) as placeholder_socket:
        port = placeholder_socket.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [CGAN.with_name("moto_server"), "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, ExitStack() as stack:
        stack.callback(server.kill)
        wait_until(is_listening)
        credentials = {"aws_access_key_id": "id", "aws_secret_access_key": "s3cret", "region_name": "us-east-1"}
        s3_bucket = boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{port}", **credentials).create_bucket(
            Bucket="sets"
        )
        yield s3_bucket, f"s3://id:s3cret@sets/a/b?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


@pytest.fixture
def bucket(s3_server):
    s3_server[0].objects.all().delete()
    return s3_server


def read_objects(store):
    entries = (entry for entry in store.objects.all() if entry.key[-1] != "/")
    return {entry.key.removeprefix("a/b/"): entry.get()["Body"].read() for entry in entries}


def test_object_store_supports_sharded_parquet_and_replacement(bucket, cgan, model, tmp_path):
    store, url = bucket
    for index in (1, 0):
        result = cgan("generate", model, "-o", url, "-n", 50, "--format=parquet", "--seed=1", f"--shard={index}/2")
        assert "s3cret" not in result.stdout + result.stderr
        generate(model, tmp_path / "local", n=50, format="parquet", seed=1, shard=(index, 2))
    assert read_objects(store) == read_directory_files(tmp_path / "local") and Manifest.read(url).spec.image_count == 50

    error_message = cgan("generate", model, "-o", url, "-n", 9, "--format", "npz", status=2).stderr
    assert "s3://sets/a/b already exists" in error_message and "s3cret" not in error_message
    assert "one file per image" in cgan("generate", model, "-o", url, "-n", 9, status=2).stderr
    for location in (url, tmp_path / "local"):
        generate(model, location, n=9, format="npz", seed=2, force=True)
    assert read_objects(store) == read_directory_files(tmp_path / "local")
    for invalid_url in ("nosuch://id:s3cret@x/y", url.replace("@sets", "@missing")):
        result = subprocess.run(
            [CGAN, "generate", model, "-o", invalid_url, "-n", "9", "--format", "npz"], capture_output=True
        )
        assert result.returncode and result.stderr.count(b"\n") == 1 and b"s3cret" not in result.stderr


def test_object_store_receives_real_images_and_probabilities(bucket, photo_model, photos, classifier, tmp_path):
    store, url = bucket
    options = {"balance": photos, "include_real": True, "classifier": classifier, "min_confidence": 0.4}
    for location in (url, tmp_path):
        generate(photo_model, location, format="parquet", seed=1, threads=1, **options)
    assert read_objects(store) == read_directory_files(tmp_path)
    assert "data/test-00000-of-00001.parquet" in read_objects(store)


def test_a_replacement_on_s3_that_is_interrupted_during_the_swap_resumes(bucket, model, tmp_path):
    (store, url), move = bucket, stores.ObjectStore.move
    options = {"n": 6, "part_size": 3, "format": "npz", "force": True, "threads": 1}
    generate(model, tmp_path, seed=2, **options)
    generate(model, url, seed=1, **options)
    user_content = read_objects(store)["train-00000.npz"][::-1]
    store.put_object(Key="a/b/train-00000.npz", Body=user_content)

    def move_until_second_part(self, name, target):
        if target == "train-00001.npz":
            raise KeyboardInterrupt
        move(self, name, target)

    with patch.object(stores.ObjectStore, "move", move_until_second_part), pytest.raises(KeyboardInterrupt):
        generate(model, url, seed=2, **options)
    assert "manifest.json" not in read_objects(store)
    result = generate(model, url, seed=2, **options)
    assert result.generated_count == 0
    assert read_objects(store) == read_directory_files(tmp_path) | {result.backups[0]: user_content}


def test_an_object_over_the_copy_limit_moves_atomically(bucket, monkeypatch):
    store, url = bucket
    source_content = bytes(range(256)) * 2**13
    store.put_object(Key="a/b/source", Body=source_content)
    store.put_object(Key="a/b/target", Body=b"old")
    monkeypatch.setattr(stores, "_MAX_COPY_BYTES", 2**20)
    output = stores.open_store(url)

    def fail_after_one_block(name):
        yield b"truncated"
        raise OSError("Connection reset")

    with patch.object(output, "read_blocks", fail_after_one_block), pytest.raises(OSError, match="reset"):
        output.move("source", "target")
    gc.collect()
    assert read_objects(store) == {"source": source_content, "target": b"old"}
    output.move("source", "target")
    assert read_objects(store) == {"target": source_content}
    with pytest.raises(FileNotFoundError):
        output.move("source", "target")
