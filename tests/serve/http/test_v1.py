"""The sampling API, compared with `Sampler`."""

import json
import subprocess
import sys
import zipfile
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest

from cgan_data.images.transforms import to_pixels
from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference
from tests.support.serving import decode_image, parse_npy_response, read_all

PATH = "/v1/models/model/sample"


def read_grid_images(response):
    grid, columns = decode_image(response.content), int(response.headers["Cgan-Columns"])
    return grid.reshape(-1, 16, columns, 16, 3).swapaxes(1, 2).reshape(-1, 16, 16, 3)


def read_zip_images(response):
    archive = zipfile.ZipFile(BytesIO(response.content))
    return np.stack([decode_image(archive.read(name)) for name in json.loads(archive.read("sample.json"))["images"]])


READERS = {
    "png": read_grid_images,
    "npy": parse_npy_response,
    "npz": lambda response: parse_npy_response(response)["images"],
    "zip": read_zip_images,
    "json": lambda response: np.stack([decode_image(b64decode(image)) for image in response.json()["images"]]),
}


def test_models_are_listed_with_their_classes(server, sampler):
    models = server.get("/v1/models").json()["models"]
    assert [model["name"] for model in models] == ["model", "demo", "floats", "input", "mask", "vector"]
    assert models[0] == server.get("/v1/models/model").json()
    assert (models[0]["classes"], models[0]["sha256"]) == (["cat", "dog", "0"], sampler.model.sha256)


@pytest.mark.parametrize("count", [2, 7, 1000])
@pytest.mark.parametrize("name", READERS)
def test_every_format_matches_sampler_and_has_headers(server, sampler, name, count):
    parameters = {"class": ["0", "cat"], "n": count, "seed": 2**64 - 1, "start": 5, "truncation": 0.7, "format": name}
    labels = np.resize([2, 0], count)
    expected = sampler.sample(labels, seed=2**64 - 1, start=5, truncation=0.7)
    for response in (
        server.get(PATH, parameters),
        server.post(PATH, json=parameters),
        server.post(PATH, params=parameters),
    ):
        assert get_max_pixel_difference(READERS[name](response)[:count], expected) <= 1
        assert response.headers["Cgan-Labels"] == ",".join(map(str, labels))
        assert response.headers["Cgan-Seed"] == str(2**64 - 1)
        assert response.headers["Cgan-Model-Sha256"] == sampler.model.sha256


def test_jpeg_is_close_to_png(server):
    png, jpeg = (server.get("/v1/models/demo/sample", {"seed": 1, "n": 20, "format": name}) for name in ("png", "jpeg"))
    assert jpeg.content.startswith(b"\xff\xd8") and jpeg.headers["Content-Type"] == "image/jpeg"
    assert np.abs(decode_image(png.content).astype(int) - decode_image(jpeg.content)).mean() < 2


def test_random_seed_is_reported_and_reproduces_image(server):
    first, second = server.get(PATH), server.get(PATH)
    assert first.content != second.content and decode_image(first.content).shape == (16, 16, 3)
    assert first.headers["Cache-Control"] == "no-store"
    assert server.get(PATH, {"seed": first.headers["Cgan-Seed"]}).content == first.content


def test_class_and_label_parameters_are_distinct(server):
    assert server.get(PATH, {"class": 0}).headers["Cgan-Labels"] == "2"
    assert server.get(PATH, {"label": 0}).headers["Cgan-Labels"] == "0"


def test_default_labels_match_generate(server, sampler):
    archive = parse_npy_response(server.get(PATH, {"n": 2000, "start": 4, "seed": 3, "format": "npz"}))
    labels = np.arange(4, 2004) % 3
    images = sampler.sample(labels, seed=3, start=4)
    assert get_max_pixel_difference(archive["images"], images) <= 1 and (archive["labels"] == labels).all()
    assert archive["classes"].tolist() == sampler.classes


def test_float32_model_with_unusual_class_names(server):
    sampler, path = Sampler(server.floats), "/v1/models/floats/sample"
    parameters, expected = {"class": sampler.classes, "seed": 1}, sampler.sample([0, 1, 2], seed=1)
    assert np.allclose(parse_npy_response(server.get(path, parameters | {"format": "npy"})), expected, atol=1e-4)
    assert get_max_pixel_difference(read_grid_images(server.get(path, parameters)), to_pixels(expected)) <= 1
    assert server.get(path, parameters | {"format": "json"}).json()["classes"] == sampler.classes
    names = zipfile.ZipFile(BytesIO(server.get(path, parameters | {"format": "zip"}).content)).namelist()
    assert names[3] == "2_%2E%2E%2F%2E%2E/000000002.png" and all(name.count("/") <= 1 for name in names)


@pytest.mark.parametrize(
    ("parameters", "status", "cause"),
    [
        ("class=Cat", 400, "Did you mean 'cat'"),
        ("label=-1", 400, "out of range"),
        ("label=cat", 400, "label.0"),
        ("class=cat&label=1", 400, "not both"),
        ("clas=cat", 400, "Did you mean 'class'"),
        ("seed=1&seed=2", 400, "2 times"),
        ("seed=", 400, "seed"),
        ("n=0", 400, "n: "),
        ("n=1&label=0&label=1", 400, "counts all"),
        ("truncation=nan", 400, "truncation"),
        (f"start={2**63 - 1}", 400, "start"),
        ("format=gif", 400, "'png'"),
        ("n=10001&format=zip", 413, "10,000"),
        ("n=1025&format=npy", 413, "npz"),
        (b'{"class": 0}', 400, "valid string"),
        (b'{"label": "0"}', 400, "valid integer"),
        (b'{"label": [true]}', 400, "valid integer"),
        (b'{"label": []}', 400, "at least 1"),
        (b"[0]", 400, "object"),
        (b"class=cat", 400, "not valid JSON"),
        (b"", 400, "empty"),
        pytest.param(b"[" * 10_000, 400, "not valid JSON", id="deep"),
        pytest.param(b"[" + b"[]," * 50_000, 400, "41,000 arrays", id="wide"),
        pytest.param(b" " * 2**23, 413, "4 MiB", id="large"),
    ],
)
def test_invalid_request_error_states_cause(server, parameters, status, cause):
    response = server.get(PATH, parameters) if isinstance(parameters, str) else server.post(PATH, data=parameters)
    assert response.status_code == status and cause in response.json()["error"]


def test_parameters_are_never_silently_ignored(server):
    assert "POST" in server.get(PATH, json={"class": "dog"}).json()["error"]
    assert "both" in server.post(PATH, params={"n": 2}, json={"class": "dog"}).json()["error"]
    upgrade = {"Connection": "Upgrade", "Upgrade": "h2c"}
    raw_headers = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 12\r\n"
    raw_headers += "Connection: Upgrade, close\r\nUpgrade: h2c\r\n\r\n"
    assert b"Set the client to HTTP/1.1" in read_all(server.send(raw_headers.encode() + b'{"label": 1}'))
    assert server.get(PATH, {"label": 1}, headers=upgrade).headers["Cgan-Labels"] == "1"
    assert server.post(PATH, data=b'\xef\xbb\xbf{"label": 1}\r\n').headers["Cgan-Labels"] == "1"


def test_model_name_is_never_used_as_path(server, model):
    for name in (model.name, str(model).replace("/", "%2F"), "%2E%2E"):
        assert read_all(server.begin(f"/v1/models/{name}/sample")).startswith(b"HTTP/1.1 404")
    assert str(model.parent) not in server.get("/v1/models").text + server.get("/metrics").text
    assert server.post("/v1/models").headers["Allow"] == "GET, HEAD"


def test_schemathesis_finds_no_failure(serve, model, tmp_path):
    server = serve(model, "--max-images", 2000)
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "model"\n"path.version" = "1"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    options = ["--seed=1", "--max-examples=60", "--phases=examples,coverage,fuzzing", "--no-color"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
    for route in ("sample", "infer"):
        assert all(server.metric("cgan_requests_total", route=route, status=status) for status in ("200", "400"))
