"""A model as bytes, and as hf://OWNER/REPO/FILE on a mock hub on loopback."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from cgan_base.errors import InstallError
from cgan_serve import InputError, Manifest, Sampler, generate
from cgan_serve.model_file.container import ModelFile
from tests.support.networks import get_max_pixel_difference
from tests.support.paths import STORED
from tests.support.serving import parse_npy_response

MODEL_PATH, OLD_MODEL_PATH = STORED / "v6-counts.onnx", STORED / "v1-resnet.onnx"
EXPECTED_IMAGES, LABELS = np.load(MODEL_PATH.with_suffix(".npy")), ["a", "b", "b", "a"]
TOKEN = "hf_mock_token"
HUB_FILES = {"/me/gan/resolve/main/onnx/m.onnx": MODEL_PATH, "/me/gan/resolve/v1/onnx/m.onnx": OLD_MODEL_PATH}

# huggingface_hub reads HF_ENDPOINT on import, so its tests need another process.
RUN_COMMANDS = """
import contextlib, io, json, sys
from cgan_cli.main import main
results = []
for arguments in sys.argv[1:]:
    sys.argv, output = ["cgan", *arguments.split()], io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main()
        except SystemExit as exit_request:
            results.append([exit_request.code, output.getvalue()])
print(json.dumps(results))
"""


class MockHubHandler(BaseHTTPRequestHandler):
    """One private repository, me/gan, with the revisions main and v1."""

    def do_HEAD(self):
        content, status = b"", 404
        if not self.path.startswith("/me/gan/") or self.headers["Authorization"] != f"Bearer {TOKEN}":
            headers = {"X-Error-Code": "RepoNotFound"}
        elif self.path in HUB_FILES:
            content, status = HUB_FILES[self.path].read_bytes(), 200
            digest = hashlib.sha256(content).hexdigest()
            headers = {"ETag": f'"{digest}"', "X-Repo-Commit": digest[:40]}
        else:
            headers = {"X-Error-Code": "EntryNotFound" if "/main/" in self.path else "RevisionNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub_environment(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        home = tmp_path_factory.mktemp("hub")
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "no_proxy": "127.0.0.1",
        }
        hub.shutdown()


def run_commands(expected_results, environment, directory):
    """Run each command, and check its exit status and a part of its output."""
    command = [sys.executable, "-c", RUN_COMMANDS, *expected_results]
    results = json.loads(subprocess.check_output(command, env=os.environ | environment, cwd=directory, timeout=300))
    for (status, output), (expected_status, expected_text) in zip(results, expected_results.values(), strict=True):
        assert status == expected_status and expected_text in output and TOKEN not in output, output
        assert status == 0 or output.count("\n") == 1


def test_commands_download_from_the_hub_and_work_offline_from_the_cache(hub_environment, tmp_path):
    url = "hf://me/gan/onnx/m.onnx"
    expected_results = {
        f"info {url} --card README.md": (0, ModelFile.read(MODEL_PATH).sha256),
        "info hf://me/gan@v1/onnx/m.onnx": (0, ModelFile.read(OLD_MODEL_PATH).sha256),
        f"generate {url} -o set -n 2": (0, "2 images"),
        "sample hf://me/other/m.onnx": (2, "me/other does not exist, or is private"),
        "sample hf://me/gan/other.onnx": (2, "me/gan has no file other.onnx"),
        "sample hf://me/gan@v2/m.onnx": (2, "me/gan has no revision v2"),
        "sample hf://me/g--n/m.onnx": (2, "Cannot download"),
    }
    run_commands(expected_results, hub_environment, tmp_path)
    assert f'Sampler("{url}")' in (tmp_path / "README.md").read_text()
    expected_results = {f"sample {url}": (0, "20 images"), "sample hf://me/gan/new.onnx": (1, "not in the cache")}
    run_commands(expected_results, hub_environment | {"HF_HUB_OFFLINE": "1"}, tmp_path)


def test_server_loads_a_model_from_the_hub(hub_environment, serve):
    server = serve("hf://me/gan/onnx/m.onnx", "--threads", 1, env=hub_environment)
    images = parse_npy_response(server.get("/v1/models/m/sample", {"class": LABELS, "seed": 1, "format": "npy"}))
    assert get_max_pixel_difference(images, EXPECTED_IMAGES) <= 1
    assert server.log == ""  # Neither the download nor the request is logged.


def test_missing_hub_extra_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InstallError, match=r"pip install .*\[hub\]"):
        Sampler("hf://me/gan/m.onnx")


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
def test_bytes_open_as_a_model_and_pickle(buffer_type):
    sampler = pickle.loads(pickle.dumps(Sampler(buffer_type(MODEL_PATH.read_bytes()), threads=1)))
    assert get_max_pixel_difference(sampler.sample(LABELS, seed=1), EXPECTED_IMAGES) <= 1


def test_bytes_generate_and_remake_a_dataset(tmp_path):
    content = MODEL_PATH.read_bytes()
    generate(content, tmp_path / "set", n=2, seed=1, progress=False)
    assert get_max_pixel_difference(Manifest.read(tmp_path / "set").remake(content, 0, 2)[0], EXPECTED_IMAGES[:2]) <= 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        pytest.param(b"", "<model bytes> is not a cgan model", id="empty"),
        pytest.param(MODEL_PATH.read_bytes()[1:], "<model bytes> is corrupt", id="corrupt"),
        pytest.param(list(MODEL_PATH.read_bytes()), "must be a path, bytes", id="list"),
        ("hf://me/gan", "is hf://OWNER/REPO"),
        ("hf://me/gan/onnx/", "is hf://OWNER/REPO"),
        ("hf://me/gan/../m.onnx", "is hf://OWNER/REPO"),
    ],
)
def test_invalid_model_gets_a_short_error(model, message):
    with pytest.raises(InputError, match=message) as error_info:
        Sampler(model)
    assert len(str(error_info.value)) < 200
