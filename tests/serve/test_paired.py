"""Models that take input images, masks or vectors, through every interface except the C library."""

import io
import json
import tarfile
import zipfile
from base64 import b64encode

import numpy as np
import pyarrow.parquet
import pytest
import tritonclient.http as triton

from cgan_base.errors import InputError
from cgan_cli.commands.sample import sample
from cgan_data.images.encoding import encode_png
from cgan_data.loading.dataset import load_dataset
from cgan_eval import evaluate
from cgan_serve import Manifest, Sampler, generate
from cgan_serve.model_file import noise
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.networks import get_max_pixel_difference, read_directory_files, run_to_pixels
from tests.support.pairs import PRESETS, make_box_dataset, save_images
from tests.support.serving import decode_image, parse_npy_response

IMAGES, CONDITIONS = make_box_dataset(15, seed=1)
EVERY_CONDITION_TYPE = pytest.mark.parametrize("condition_type", PRESETS)
INVALID_CONDITIONS = {
    "input": [
        (CONDITIONS["input"][:, :8], "not uint8"),
        (CONDITIONS["input"] / 255, "not float64"),
        (CONDITIONS["input"] * np.int16(2), "outside 0 to 255"),
    ],
    "mask": [
        (CONDITIONS["input"], "not uint8"),
        (CONDITIONS["mask"] // 2, "values are 0, 7, 255"),
        (CONDITIONS["mask"][0], "not uint8"),
    ],
    "vector": [
        (CONDITIONS["vector"][:, :2], "not float32"),
        (CONDITIONS["vector"] * 100, "far out of its range"),
        (CONDITIONS["vector"] * np.nan, "holds nan"),
    ],
}


def encode_json_inputs(condition_type, arrays):
    return (
        arrays.tolist()
        if condition_type == "vector"
        else [b64encode(encode_png(np.atleast_3d(a))).decode() for a in arrays]
    )


@EVERY_CONDITION_TYPE
def test_images_match_pytorch_at_any_batch_size_and_follow_condition(paired, condition_type):
    sampler, inputs = Sampler(paired[condition_type]), CONDITIONS[condition_type]
    images, z = sampler.sample(inputs=inputs, seed=3), noise.generate_normal_noise(3, np.arange(15), 8)
    assert (
        get_max_pixel_difference(
            images, run_to_pixels(Checkpoint.load(paired[condition_type].with_suffix(".pt")).generator, z, inputs)
        )
        <= 1
    )
    single_images = [sampler.sample(inputs={condition_type: inputs[row, None]}, seed=3, start=row) for row in range(15)]
    assert get_max_pixel_difference(images, np.concatenate(single_images)) <= 1
    target_error, other_error = (np.abs(images.astype(int) - targets).mean() for targets in (IMAGES, IMAGES[::-1]))
    assert target_error < 0.7 * other_error
    assert get_max_pixel_difference(images, sampler.sample(inputs=inputs, seed=4)) > 1


@EVERY_CONDITION_TYPE
def test_invalid_condition_raises_input_error(paired, sampler, condition_type, tmp_path):
    paired_sampler = Sampler(paired[condition_type])
    for inputs, message in [
        *INVALID_CONDITIONS[condition_type],
        ({"label": [0]}, "needs one input"),
        ([[1], [1, 2]], "equal shapes"),
    ]:
        with pytest.raises(InputError, match=message):
            paired_sampler.sample(inputs=inputs)
    for call in (
        lambda: paired_sampler.sample([0]),
        lambda: paired_sampler.batches(4),
        lambda: generate(paired_sampler.model, tmp_path / "a", n=3),
    ):
        with pytest.raises(InputError, match="has no classes"):
            call()
    with pytest.raises(InputError, match="takes classes"):
        sampler.sample([0], inputs=CONDITIONS[condition_type])
    assert not list(tmp_path.iterdir())


@EVERY_CONDITION_TYPE
def test_both_http_apis_match_sampler(paired, server, condition_type):
    inputs, path = CONDITIONS[condition_type][:3], f"/v1/models/{condition_type}/sample"
    expected = Sampler(paired[condition_type]).sample(inputs=inputs[[0, 1, 2, 0, 1]], seed=9)
    parameters = {"inputs": encode_json_inputs(condition_type, inputs), "n": 5, "seed": 9}
    assert (
        get_max_pixel_difference(parse_npy_response(server.post(path, json=parameters | {"format": "npy"})), expected)
        <= 1
    )
    assert np.array_equal(
        parse_npy_response(server.post(path, json=parameters | {"format": "npz"}))[f"{condition_type}s"][:3], inputs
    )
    assert (
        len(zipfile.ZipFile(io.BytesIO(server.post(path, json=parameters | {"format": "zip"}).content)).namelist())
        == 11
    )
    assert server.get(f"/v1/models/{condition_type}").json()["condition"]["shape"] == list(inputs.shape[1:])

    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    spec = next(spec for spec in client.get_model_metadata(condition_type)["inputs"] if spec["name"] == condition_type)
    tensor = triton.InferInput(condition_type, [3, *spec["shape"][1:]], spec["datatype"])
    for binary in (True, False):
        result = client.infer(condition_type, [tensor.set_data_from_numpy(inputs, binary)], parameters={"seed": 9})
        assert get_max_pixel_difference(result.as_numpy("image"), expected[:3]) <= 1


@pytest.mark.parametrize(
    ("name", "body", "status", "message"),
    [
        ("mask", {"class": "0"}, 400, "has no classes"),
        ("demo", {"inputs": [[1.0]]}, 400, "no other inputs"),
        ("mask", {"inputs": [[1.0]]}, 400, "image files in base64"),
        ("mask", {"inputs": ["%%"]}, 400, "not base64"),
        ("mask", {"inputs": ["AAAA"]}, 400, "Cannot read inputs.0"),
        ("mask", {"inputs": encode_json_inputs("mask", CONDITIONS["mask"][:1] // 2)}, 400, "values 0, 7, 255"),
        ("mask", {"inputs": encode_json_inputs("mask", CONDITIONS["input"][:1])}, 400, "it is in color"),
        (
            "input",
            {"inputs": encode_json_inputs("input", CONDITIONS["input"][:1, :8])},
            400,
            "is 20x8, but this model takes 20x16",
        ),
        ("vector", {"inputs": [[1, 2]]}, 400, r"float32 [N, 3]"),
        ("vector", {"inputs": [[1, 2, 1e9]]}, 400, "far out of its range"),
        ("vector", {"inputs": [[1, 2, 1]], "n": 10**7}, 413, "more than one request may have"),
    ],
)
def test_v1_error_describes_invalid_condition(server, name, body, status, message):
    response = server.post(f"/v1/models/{name}/sample", json=body)
    assert response.status_code == status and message in response.json()["error"]


def test_v2_error_describes_invalid_tensor(server):
    for name, shape, message in [("label", [1], "takes the input mask, not label"), ("mask", [1, 1, 1], "[N, 16, 20]")]:
        tensor = {"name": name, "datatype": "INT64", "shape": shape, "data": [0]}
        assert message in server.post("/v2/models/mask/infer", json={"inputs": [tensor]}).json()["error"]


def read_stored_pairs(directory, data_format, condition_type):
    """Return the images and their conditions, read without cgan's readers."""

    def decode_condition(content):
        return np.array(json.loads(content), np.float32) if condition_type == "vector" else decode_image(content)

    if data_format == "npz":
        parts = [np.load(path) for path in sorted(directory.glob("*.npz"))]
        return [np.concatenate([part[key] for part in parts]) for key in ("images", f"{condition_type}s")]
    if data_format == "parquet":
        rows = pyarrow.parquet.read_table(directory / "data").to_pylist()
        files, cells = [row["image"]["bytes"] for row in rows], [row[condition_type] for row in rows]
        conditions = cells if condition_type == "vector" else [decode_image(cell["bytes"]) for cell in cells]
        return [*map(decode_image, files)], conditions
    if data_format == "webdataset":
        members = {}
        for path in sorted(directory.glob("*.tar")):
            with tarfile.open(path) as tar:
                members |= {member.name: tar.extractfile(member).read() for member in tar}
    else:
        members = {name: content for name, content in sorted(read_directory_files(directory).items()) if "/" in name}
    images = [decode_image(content) for name, content in members.items() if condition_type not in name]
    return images, [decode_condition(content) for name, content in members.items() if condition_type in name]


@EVERY_CONDITION_TYPE
@pytest.mark.parametrize("data_format", ["folder", "npz", "parquet", "webdataset"])
def test_generate_writes_each_image_with_its_condition(paired, condition_type, data_format, tmp_path):
    options = {"inputs": CONDITIONS[condition_type], "per_input": 2, "seed": 5, "format": data_format, "part_size": 11}
    for index in (1, 0):
        result = generate(paired[condition_type], tmp_path, shard=(index, 2), **options)
    expected_conditions = np.concatenate([CONDITIONS[condition_type]] * 2)
    images, conditions = map(np.array, read_stored_pairs(tmp_path, data_format, condition_type))
    assert (
        result.complete
        and result.images == 30
        and np.array_equal(conditions.reshape(expected_conditions.shape), expected_conditions)
    )
    assert (
        get_max_pixel_difference(images, Sampler(paired[condition_type]).sample(inputs=expected_conditions, seed=5))
        <= 1
    )
    assert (
        get_max_pixel_difference(
            images[14:17], Manifest.read(tmp_path).remake(paired[condition_type], 14, 3, CONDITIONS[condition_type])[0]
        )
        <= 1
    )
    assert generate(paired[condition_type], tmp_path, shard=(0, 2), **options).generated_count == 0


def test_different_inputs_are_rejected_unless_force_replaces_dataset(paired, tmp_path):
    masks = CONDITIONS["mask"]
    generate(paired["mask"], tmp_path / "a", inputs=masks, seed=1, part_size=4, image_format="jpeg")
    with pytest.raises(InputError, match="differs in: inputs"):
        generate(paired["mask"], tmp_path / "a", inputs=masks[::-1], seed=1, part_size=4, image_format="jpeg")
    for name in "ab":
        generate(paired["mask"], tmp_path / name, inputs=masks[:9], seed=1, part_size=4, force=True)
    assert read_directory_files(tmp_path / "a") == read_directory_files(tmp_path / "b")
    data = load_dataset(tmp_path / "a", condition=Sampler(paired["mask"]).metadata.condition)
    assert np.array_equal(data.conditions, masks[data.source_indices])


def test_commands_accept_input_option(paired, run_cgan_in_process, tmp_path):
    save_images(tmp_path / "masks", CONDITIONS["mask"])
    run_cgan_in_process("sample", paired["mask"], "--input", "masks", "-n", 3, "-o", "sheet.png")
    assert decode_image((tmp_path / "sheet.png").read_bytes()).shape[2] == 3
    assert (
        "30 images"
        in run_cgan_in_process("generate", paired["mask"], "--input", "masks", "--per-input", 2, "-o", "set").out
    )
    assert "Its inputs (--input) are masks" in run_cgan_in_process("sample", paired["mask"], status=2).err
    assert "takes vectors" in run_cgan_in_process("sample", paired["vector"], "--input", "masks", status=2).err
    assert "name=mask" in run_cgan_in_process("info", paired["mask"]).out


def test_sample_does_not_overwrite_an_input_file(paired, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images(tmp_path / "data/mask", CONDITIONS["mask"][:2])
    (tmp_path / "link.png").symlink_to("data/mask/000.png")
    expected = read_directory_files(tmp_path)
    for input_path in ("data/mask/000.png", "link.png", "data/mask", "data"):
        with pytest.raises(InputError, match="would overwrite"):
            sample(paired["mask"], input_path=input_path, out=tmp_path / "data/mask/000.png")
    assert read_directory_files(tmp_path) == expected
    for _ in range(2):  # An image grid beside the input directory is replaced as usual.
        sample(paired["mask"], input_path="data", out=tmp_path / "data/sheet.png")


@EVERY_CONDITION_TYPE
def test_trained_model_passes_evaluation(paired, condition_type, tmp_path):
    images, conditions = make_box_dataset(400)
    scores = evaluate(
        paired[condition_type], (images, conditions[condition_type]), report=tmp_path / "r.html", threads=1
    )
    assert scores.split_verified and scores.to_target.l1 < scores.to_other_targets.l1
    assert scores.agreement.real > 0.8 and "ignores its condition" not in scores.problems
    assert "Held-out pairs" in (tmp_path / "r.html").read_text()


def test_evaluation_detects_ignored_condition_collapse_and_copying(paired, monkeypatch):
    images, conditions = make_box_dataset(400)
    monkeypatch.setattr(Sampler, "sample", lambda self, inputs, **_: images[:1].repeat(len(inputs), axis=0))
    scores = evaluate(paired["vector"], (images, conditions["vector"]), threads=1)
    assert scores.problems == ["ignores its condition", "collapsed", "copied"] and not scores.passed
