"""A model file with a correct checksum but inconsistent metadata raises InputError, which names the key."""

import json
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgan_base.errors import InputError
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.metadata import Noise
from cgan_serve.runtime.session import open_session
from tests.support.paths import STORED

METADATA = {path.stem: json.dumps(ModelFile.read(path).metadata.to_dict()) for path in sorted(STORED.glob("*.onnx"))}
DELETED = object()


def write_edited_model(directory, stem, keys, value):
    """Copy a stored model with the metadata value at the path `keys` replaced, and a correct checksum."""
    container = values = json.loads(METADATA[stem])
    for key in keys[:-1]:
        container = container[key]
    if value is DELETED:
        del container[keys[-1]]
    else:
        container[keys[-1]] = value
    content = (STORED / f"{stem}.onnx").read_bytes()
    (path := directory / "edited.onnx").write_bytes(
        ModelFile.from_onnx("", content, SimpleNamespace(to_dict=lambda: values)).content
    )
    return path


def list_key_paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    return [path for key, child in children for path in [(*prefix, key), *list_key_paths(child, (*prefix, key))]]


@pytest.mark.parametrize(
    ("stem", "keys", "value", "message"),
    [
        ("v1-resnet", ["format_version"], "2", "format_version must be a positive integer, not '2'"),
        ("v1-resnet", ["classes"], [], "classes must be empty if and only if there is a condition"),
        ("v1-resnet", ["classes"], "ab", "classes must be a list of strings"),
        ("v1-resnet", ["classes"], ["a", "a"], "classes contains 'a' more than once"),
        ("v1-resnet", ["layout"], DELETED, "lacks the key 'layout'"),
        ("v1-resnet", ["layout"], "NCHW", "layout must be NHWC for uint8 output"),
        ("v1-resnet", ["color"], 1, "unknown key 'color'"),
        ("v1-resnet", ["working_bytes"], 0, "working_bytes must be an integer of at least 1, not 0"),
        ("v1-resnet", ["inputs", 0], DELETED, r"inputs must be \('z', 'float32'"),
        ("v1-resnet", ["inputs", 0, "shape"], [-8], r"inputs\[0\].shape must be"),
        ("v1-resnet", ["output", "shape"], [16, 16], r"output.shape must be \[H, W, C\]"),
        ("v1-resnet", ["output", "shape"], [2**16, 2**16, 3], "smaller than 2 GiB"),
        ("v1-resnet", ["noise", "truncation"], -1, "noise.truncation must be a positive number"),
        ("v1-resnet", ["noise", "distribution"], "cauchy", "unknown kind.*cauchy"),
        ("v1-resnet", ["lineage"], [], "lineage must be an object"),
        ("v3-mask", ["condition", "values"], [256], "condition.values must be"),
        ("v3-mask", ["condition", "shape"], [3, 3], r"inputs must be .*'mask', 'uint8', \[3, 3\]"),
        ("v3-vector", ["condition", "low", 0], DELETED, "condition.low must be a list of"),
        ("v3-vector", ["condition", "low", 0], 1e30, "at most condition.high"),
    ],
)
def test_invalid_metadata_error_names_the_key(stem, keys, value, message, tmp_path):
    with pytest.raises(InputError, match=rf"edited\.onnx has invalid metadata: .*{message}"):
        ModelFile.read(write_edited_model(tmp_path, stem, keys, value))


@given(st.data())
@settings(max_examples=150)
def test_any_edited_value_raises_input_error_or_gives_usable_metadata(tmp_path_factory, data):
    stem = data.draw(st.sampled_from(list(METADATA)))
    keys = data.draw(st.sampled_from(list_key_paths(json.loads(METADATA[stem]))))
    value = data.draw(st.sampled_from([DELETED, None, True, -1, 0, 1.5, 10**400, "x", [], [[]], {}, {"name": 1}]))
    with suppress(InputError):
        metadata = ModelFile.read(write_edited_model(tmp_path_factory.getbasetemp(), stem, keys, value)).metadata
        assert metadata.input_condition.make_dummy_inputs(2).shape == (2, *metadata.inputs[1].shape)
        assert metadata.z_dim > 0 and metadata.output.bytes > 0 and metadata.working_bytes > 0


@pytest.mark.parametrize("keys", [["inputs", 0, "shape", 0], ["output", "shape", 0]])
def test_metadata_that_contradicts_the_graph_is_rejected(keys, tmp_path):
    original = ModelFile.read(STORED / "v1-resnet.onnx")
    session = open_session(original.content, original.name)
    original.validate_signature(session)
    with pytest.raises(InputError, match=r"it declares .*\[77.*but the graph has z float32"):
        ModelFile.read(write_edited_model(tmp_path, "v1-resnet", keys, 77)).validate_signature(session)


@pytest.mark.parametrize(
    ("changes", "expected_version"),
    [
        ({}, 1),
        ({"noise": Noise(distribution="uniform01")}, 3),
        ({"split_rule": {"version": 2, "holdout": 0.2}}, 3),
        ({"lineage": {"ancestors": [], "ancestor_hashes": "", "is_complete": True}}, 3),
    ],
)
def test_metadata_round_trips_in_oldest_sufficient_format(changes, expected_version, tmp_path):
    expected = replace(ModelFile.read(STORED / "v1-resnet.onnx").metadata, **changes)
    (tmp_path / "m.onnx").write_bytes(ModelFile.from_onnx("", b"", expected).content)
    actual = ModelFile.read(tmp_path / "m.onnx").metadata
    assert actual == expected and actual.format_version == expected_version
    assert actual.to_dict().keys() & {"split_rule", "lineage"} == changes.keys() - {"noise"}
