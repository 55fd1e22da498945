"""Server startup, authorization and model reloading."""

import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cgan_export import export
from cgan_serve import Sampler
from cgan_serve.http.registry import parse_model_arguments
from tests.support.networks import ResNet, calibrate_batch_norm, get_max_pixel_difference, replace_metadata
from tests.support.serving import parse_npy_response, wait_until

PATH = "/v1/models/live/sample?class=dog&seed=1&format=npy"


@pytest.fixture(scope="module")
def replacement_model(tmp_path_factory):
    """A model with different weights and one more class."""
    torch.manual_seed(1)
    path = tmp_path_factory.mktemp("replacement_model") / "next.onnx"
    return export(calibrate_batch_norm(ResNet(classes=4)), path, z_dim=8, classes=["cat", "dog", "0", "emu"]).path


def replace_symlink(link, target):
    link.with_name("new").symlink_to(target)
    link.with_name("new").replace(link)


def test_model_name_defaults_to_file_stem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "epoch=3.onnx").touch()
    arguments = ["a/b.v2.onnx", "x=a/b=c.onnx", "runs/lr=1/m.onnx", "epoch=3.onnx", "demo"]
    assert parse_model_arguments(arguments) == dict(
        zip(["b.v2", "x", "m", "epoch=3", "demo"], [arguments[0], "a/b=c.onnx", *arguments[2:]], strict=True)
    )


@pytest.mark.parametrize(
    ("arguments", "key", "cause"),
    [
        (["a/m.onnx", "b/m.onnx"], None, "both be named 'm'"),
        (["=m.onnx"], None, "cannot name"),
        ([], None, "Cannot read"),
        (["--host", "0.0.0.0"], None, "CGAN_API_KEY"),
        (["--host", "0.0.0.0"], " ", "empty"),
        (["--no-auth"], "s3cret", "Remove one"),
        ([], "s3crét", "ASCII"),
    ],
)
def test_startup_error_is_one_line(run_cgan_in_process, monkeypatch, arguments, key, cause):
    if key:
        monkeypatch.setenv("CGAN_API_KEY", key)
    # Models are loaded after the other checks, so a check that wrongly passes cannot leave a server running.
    message = run_cgan_in_process("serve", "--port=0", *arguments, "missing.onnx", status=2).err
    assert cause in message and message.count("\n") == 1 and "s3cr" not in message


def test_port_in_use_is_reported(cgan):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "already in use" in cgan("serve", "--port", listener.getsockname()[1], status=1).stderr


def test_api_key_is_required_except_for_probes_and_static_files(serve):
    server = serve(env={"CGAN_API_KEY": "s3cret\n"})
    spec = server.get("/openapi.json").json()
    for template, operations in spec["paths"].items():
        for method, operation in operations.items():
            path, send_request = template.format(name="demo", version=1), getattr(server, method)
            is_probe = path.startswith("/v2/health/")
            assert bool(operation["security"]) != is_probe
            for header in (None, "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"):
                assert send_request(path, headers={"Authorization": header}).status_code == (200 if is_probe else 401)
            response = send_request(path, headers={"Authorization": "Bearer s3cret", "Host": "example.test"})
            assert response.status_code in (200, 400)
    for path in ("/v2/models/other/ready", "/v2/models/dem/versions/1/ready", "/v1/models/other"):
        assert server.get(path).status_code == 401 and "demo" not in server.get(path).text
    headers = {"Authorization": "Bearer s3cret", "Sec-Fetch-Site": "cross-site"}
    assert server.get("/v1/models", headers=headers).ok
    assert server.get("/").ok and "s3cre" not in server.log


def test_without_key_nonlocal_host_header_is_rejected(server, serve):
    for host, status in [("localhost:1", 200), ("[::1]:1", 200), ("127.0.0.1.example.test", 403), ("[", 403)]:
        assert server.get("/v1/models", headers={"Host": host}).status_code == status
    open_server = serve("--no-auth")
    assert open_server.get("/v1/models", headers={"Host": "example.test"}).ok
    assert open_server.get("/v1/models", headers={"Origin": "http://example.test"}).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Referer": "http://127.0.0.1.example.test/page"}, 403),
        ({"Sec-Fetch-Site": "none"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.test"}, 200),
        ({"Origin": "http://127.0.0.1:8888"}, 200),
        ({"Origin": "http://proxy.test", "X-Forwarded-Host": "proxy.test"}, 200),
    ],
)
def test_without_key_cross_site_requests_generate_no_image(server, headers, status):
    path, image_count = "/v1/models/model/sample", server.metric("cgan_images_total")
    assert server.get(path, headers=headers).status_code == status
    assert server.post(path, data="{}", headers=headers | {"Content-Type": "text/plain"}).status_code == status
    assert server.metric("cgan_images_total") - image_count == (2 if status == 200 else 0)
    assert server.get("/", headers=headers).ok


@pytest.mark.parametrize("method", ["symlink", "overwrite"])
def test_replaced_model_is_reloaded_without_failed_requests(serve, model, replacement_model, tmp_path, method):
    live, samplers = tmp_path / "live.onnx", [Sampler(model), Sampler(replacement_model)]
    expected = {sampler.model.sha256: sampler.sample("dog", seed=1) for sampler in samplers}
    replace_model = (
        (lambda new: replace_symlink(live, new))
        if method == "symlink"
        else (lambda new: live.write_bytes(new.read_bytes()))
    )
    replace_model(model)
    server, seen_hashes, stop_requested = serve(live), set(), threading.Event()

    def run_client():
        while not stop_requested.is_set():
            response = server.get(PATH)
            images, sha256 = parse_npy_response(response), response.headers["Cgan-Model-Sha256"]
            assert get_max_pixel_difference(images, expected[sha256]) <= 1
            seen_hashes.add(sha256)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(run_client) for _ in range(3)]
        try:
            wait_until(lambda: seen_hashes)
            replace_model(replacement_model)
            wait_until(lambda: len(seen_hashes) == 2)
        finally:
            stop_requested.set()
    assert [future.exception() for future in clients] == [None] * 3
    assert server.metric("cgan_model_info") == server.metric("cgan_model_info", sha256=samplers[1].model.sha256) == 1
    assert server.get("/v1/models/live/sample?class=emu").ok


def test_invalid_replacement_leaves_old_model_serving(serve, model, tmp_path):
    larger_output = {"name": "image", "dtype": "uint8", "shape": [32, 32, 3]}
    (larger_path := tmp_path / "larger.onnx").write_bytes(replace_metadata(model, output=larger_output))
    (live := tmp_path / "live.onnx").write_bytes(original := model.read_bytes())
    server = serve(live)
    expected = server.get(PATH).content
    cases = [
        (lambda: live.write_bytes(b"x" + original[1:]), "corrupt"),
        (
            lambda: live.write_bytes(replace_metadata(model, classes=("dog", "cat", "0"))),
            "label 0 was 'cat' and is 'dog'",
        ),
        (lambda: larger_path.replace(live), "from uint8 [16, 16, 3] to uint8 [32, 32, 3]"),
        (live.unlink, "No such file"),
    ]
    for count, (modify_file, cause) in enumerate(cases, 1):
        modify_file()
        wait_until(lambda count=count: server.metric("cgan_model_reloads_total", result="refused") == count)
        assert cause in server.log and server.metric("cgan_model_stale") == 1 and server.get(PATH).content == expected
    assert len(re.findall(r"^\d{4}-\S+ \S+ ERROR Model 'live'", server.log, re.MULTILINE)) == len(cases)
    live.write_bytes(original)
    wait_until(lambda: server.metric("cgan_model_stale") == 0)
