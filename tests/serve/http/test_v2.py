"""The Open Inference Protocol, tested with Triton's client."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from cgan_base.errors import InputError
from cgan_serve import Sampler
from cgan_serve.http.v2 import tensors
from tests.support.networks import get_max_pixel_difference

LABELS = np.arange(50) % 3
Z = np.random.default_rng(0).standard_normal((50, 8), np.float32)
LABEL = {"name": "label", "datatype": "INT64", "shape": [1], "data": [0]}
SEED = LABEL | {"name": "seed"}
NOISE = {"name": "z", "datatype": "FP32", "shape": [1, 8], "data": [0] * 8}


@pytest.fixture
def client(server):
    with InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def make_inputs(binary=True, **arrays):
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("model") and client.is_model_ready("model", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("model", "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("model")
    assert [(spec["name"], spec["shape"]) for spec in metadata["inputs"]] == [("label", [-1]), ("z", [-1, 8])]
    assert metadata["outputs"] == [{"name": "image", "datatype": "UINT8", "shape": [-1, 16, 16, 3]}]


def test_config_lists_the_tensors_with_their_batch_axis(client):
    config = client.get_model_config("model")
    assert config == client.get_model_config("model", "1")
    assert (config["name"], config["max_batch_size"]) == ("model", 0)
    assert [(spec["name"], spec["data_type"], spec["dims"]) for spec in config["input"] + config["output"]] == [
        ("label", "TYPE_INT64", [-1]),
        ("z", "TYPE_FP32", [-1, 8]),
        ("image", "TYPE_UINT8", [-1, 16, 16, 3]),
    ]
    with pytest.raises(InferenceServerException, match="Unknown model"):
        client.get_model_config("other")


@pytest.mark.parametrize("name", ["model", "input", "mask"])
def test_request_with_every_listed_input_succeeds(client, name):
    metadata = client.get_model_metadata(name)
    arrays = {
        spec["name"]: np.zeros([2, *spec["shape"][1:]], triton_to_np_dtype(spec["datatype"]))
        for spec in metadata["inputs"]
    }
    assert list(client.infer(name, make_inputs(**arrays)).as_numpy("image").shape) == [
        2,
        *metadata["outputs"][0]["shape"][1:],
    ]


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True, None])
def test_tritonclient_images_match_sampler(client, server, sampler, binary_in, binary_out):
    outputs = None if binary_out is None else [InferRequestedOutput("image", binary_out)]

    def infer_images(name, **arrays):
        result = client.infer(name, make_inputs(binary_in, **arrays), outputs=outputs, request_id="[]")
        assert ("data" in result.get_output("image")) == (binary_out is False) and result.get_response()["id"] == "[]"
        return result.as_numpy("image")

    assert get_max_pixel_difference(infer_images("model", z=Z, label=LABELS), sampler.sample(LABELS, z=Z)) <= 1
    seeded = infer_images("model", label=LABELS[:, None].astype(np.int32), seed=np.array([2**64 - 1], np.uint64))
    assert get_max_pixel_difference(seeded, sampler.sample(LABELS, seed=2**64 - 1)) <= 1
    assert np.allclose(infer_images("floats", label=LABELS, z=Z), Sampler(server.floats).sample(LABELS, z=Z), atol=1e-4)


def test_parameters_apply_and_seed_is_reported(client, sampler):
    result = client.infer("model", make_inputs(label=LABELS), "1", parameters={"start": 9, "truncation": 1}, priority=1)
    reported = result.get_response()["parameters"]
    expected = sampler.sample(LABELS, seed=reported["seed"], start=9, truncation=1)
    assert get_max_pixel_difference(result.as_numpy("image"), expected) <= 1
    assert reported["model_sha256"] == sampler.model.sha256
    seeded = client.infer("model", make_inputs(label=LABELS), parameters={"seed": 4}).as_numpy("image")
    assert get_max_pixel_difference(seeded, sampler.sample(LABELS, seed=4)) <= 1


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_nonfinite_z_is_rejected(client, binary, value):
    with pytest.raises(InferenceServerException, match=r"400.*NaN or infinity"):
        client.infer("model", make_inputs(binary, label=LABELS, z=np.full((50, 8), value)))


def test_compressed_request_gets_415(client):
    with pytest.raises(InferenceServerException, match=r"415.*Content-Encoding"):
        client.infer("model", make_inputs(label=LABELS), request_compression_algorithm="gzip")


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([NOISE], "label is missing"),
        ([LABEL, LABEL], "twice"),
        ([LABEL | {"name": "labels"}], "'label'"),
        ([LABEL | {"data": [-1]}], "out of range"),
        ([LABEL | {"data": [2**70]}], "out of range"),
        ([LABEL | {"data": ["0"]}], "valid integer"),
        ([LABEL | {"data": [0.5]}], "valid integer"),
        ([LABEL | {"datatype": "FP32"}], "integer"),
        ([LABEL | {"shape": [2]}], "shape [2]"),
        ([LABEL | {"shape": [0], "data": []}], "empty"),
        ([LABEL | {"shape": [10**30]}], "10,000"),
        ([LABEL | {"shape": [1, 2], "data": [0, 0]}], "flat list"),
        ([LABEL | {"data": None}], "either data"),
        ([LABEL | {"data": None, "parameters": {"binary_data_size": 4}}], "8 bytes"),
        ([LABEL | {"data": None, "parameters": {"binary_data_size": 8}}], "0 bytes are left"),
        ([LABEL, NOISE | {"shape": [2, 4]}], "[1, 8]"),
        ([LABEL, NOISE, SEED], "cannot be combined"),
        ([LABEL, SEED | {"data": [-1]}], "seed must be"),
        ([LABEL, SEED | {"shape": [2], "data": [1, 2]}], "one seed"),
    ],
)
def test_invalid_input_error_states_cause(server, inputs, cause):
    response = server.post("/v2/models/model/infer", json={"inputs": inputs})
    assert 400 <= response.status_code < 500 and cause in response.json()["error"]


@pytest.mark.parametrize("length", ["x", "-1", "9999", "9" * 5000, None])
def test_invalid_json_length_header_is_rejected(server, length):
    json_header = json.dumps({"inputs": [LABEL]}).encode()
    headers = {"Inference-Header-Content-Length": length or str(len(json_header))}
    response = server.post("/v2/models/model/infer", data=json_header + b"more", headers=headers)
    assert response.status_code == 400 and ("Length" if length else "4 more bytes") in response.text


NUMBERS = st.integers(-(2**70), 2**70) | st.floats() | st.just(10**400)


@given(
    st.sampled_from(list(tensors.DTYPES)),
    st.lists(st.integers(0, 3), max_size=2),
    st.lists(st.recursive(NUMBERS | st.booleans() | st.text(max_size=1), st.lists, max_leaves=3), max_size=4),
)
def test_json_tensor_has_declared_shape_or_is_rejected(datatype, shape, data):
    try:
        array = tensors.read_inputs(
            [tensors.Input(name="z", shape=shape, datatype=datatype, data=data)], memoryview(b"")
        )["z"]
    except InputError:
        return
    assert list(array.shape) == shape and array.dtype == tensors.DTYPES[datatype]
    assert array.dtype.kind == "f" or array.ravel().tolist() == np.array(data, object).ravel().tolist()


@given(st.sampled_from(list(tensors.DTYPES)), st.integers(1, 4), st.integers(1, 4))
def test_flat_nested_and_binary_tensors_agree(datatype, rows, columns):
    array = np.arange(rows * columns, dtype=tensors.DTYPES[datatype]).reshape(rows, columns)
    encodings = [
        {"data": array.tolist()},
        {"data": array.ravel().tolist()},
        {"parameters": {"binary_data_size": array.nbytes}},
    ]
    inputs = [
        tensors.Input(name=name, shape=[rows, columns], datatype=datatype, **encoding)
        for name, encoding in zip(("label", "z", "seed"), encodings, strict=True)
    ]
    assert all((actual == array).all() for actual in tensors.read_inputs(inputs, memoryview(array.tobytes())).values())
