"""Python names that become external ones: JSON keys, stored keys, state-dict keys, HTTP names and command options.

Users' programs and stored files depend on external_names.json. Add new names to it; never change or remove one.
"""

import dataclasses
import hashlib
import json
import typing
from pathlib import Path

import pytest
import torch
import typer.main
from typer.testing import CliRunner

from cgan_cli.main import app
from cgan_data.loading.dataset import load_dataset
from cgan_eval import ConditionedScores, Scores
from cgan_export import Report
from cgan_serve import generate
from cgan_train import train
from cgan_train.config.loader import PRESETS, get_requested_condition, read_preset, resolve_config
from cgan_train.engine.step import Gan
from tests.support.pairs import PRESETS as PAIRED_PRESETS
from tests.support.pairs import make_box_dataset

EXPECTED = json.loads(Path(__file__).with_name("external_names.json").read_text())


def list_key_paths(value, prefix=""):
    """Return the dotted paths of all string keys in nested dicts and lists."""
    if isinstance(value, list | tuple):
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    if not isinstance(value, dict):
        return []
    items = [(f"{prefix}{key}", item) for key, item in value.items() if isinstance(key, str)]
    return sorted(path for key, item in items for path in (key, *list_key_paths(item, f"{key}.")))


def get_field_tree(annotation):
    """Return the nested field names of a dataclass, as `asdict` gives them."""
    if not dataclasses.is_dataclass(annotation):
        return [get_field_tree(argument) for argument in typing.get_args(annotation)]
    hints = typing.get_type_hints(annotation)
    return {field.name: get_field_tree(hints[field.name]) for field in dataclasses.fields(annotation)}


def assert_pinned(group, names):
    assert not set(EXPECTED[group]) - set(names)


def test_command_options():
    commands = typer.main.get_command(app).commands
    options = [(name, flag) for name, command in commands.items() for option in command.params for flag in option.opts]
    assert_pinned("options", [f"{name} {flag}" for name, flag in options if flag.startswith("-")])


@pytest.mark.parametrize("command", ["info demo", "info disks", "bench --seconds 0 --batch-size 1"])
def test_json_output(command):
    assert_pinned(command, list_key_paths(json.loads(CliRunner().invoke(app, f"{command} --json").stdout)))


@pytest.mark.parametrize("result_class", [Scores, ConditionedScores, Report])
def test_result_fields(result_class):
    assert_pinned(result_class.__name__, list_key_paths(get_field_tree(result_class)))


def test_http_names(server):
    document = server.get("/openapi.json").json()
    operations = [(path, operation) for path, item in document["paths"].items() for operation in item.values()]
    assert_pinned("operations", [f"{path} {operation['operationId']}" for path, operation in operations])
    schemas = document["components"]["schemas"]
    assert_pinned("schemas", [f"{name}.{key}" for name in schemas for key in schemas[name].get("properties", [""])])
    for path in ["/", *document["paths"]]:
        for method in (server.get, server.post):
            method(path.format(name="demo", version="1"))
    lines = [line for line in server.get("/metrics").text.splitlines() if 'route="' in line]
    assert_pinned("route labels", {line.split('route="')[1].split('"')[0] for line in lines})


def test_manifest_keys(tmp_path):
    generate("demo", tmp_path / "set", n=2, seed=0, progress=False)
    assert_pinned("manifest", list_key_paths(json.loads((tmp_path / "set/manifest.json").read_text())))


def test_checkpoint_keys_and_loss_columns(tmp_path):
    content = torch.load(train("disks", tmp_path / "run", steps=1, seed=0, size=8, progress=False))
    content |= {
        "generator": None,
        "training": dict.fromkeys(content["training"]) | {"0": content["training"]["processes"]},
    }
    assert_pinned("checkpoint", list_key_paths(content))
    assert_pinned("losses.csv", (tmp_path / "run/losses.csv").read_text().splitlines()[0].split(","))


@pytest.mark.parametrize("preset", PRESETS)
def test_state_dict_keys_and_parameter_order(preset):
    """Optimizer state is stored by position, so the order of the parameters is pinned too."""
    table, (images, conditions) = read_preset(preset, {"width": 8, "d_width": 8}), make_box_dataset(8)
    kind = next((kind for kind in conditions if PAIRED_PRESETS[kind] == preset), None)
    data = load_dataset((images, conditions[kind] if kind else [0, 1] * 4), condition=get_requested_condition(table))
    config = resolve_config(table, data.shape)
    networks = Gan(config, config.build_architecture(data.shape, len(data.classes), data.condition)).networks
    names = {name: [[*network.state_dict()], [*dict(network.named_parameters())]] for name, network in networks.items()}
    assert_pinned(f"networks of {preset}", [hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]])
