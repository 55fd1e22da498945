"""The provenance that `cgan info` prints, and the model card that it writes."""

import html
import json
import re
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from cgan_base.errors import InputError
from cgan_cli.main import app
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.model_card import render_model_card
from cgan_serve.model_file.provenance import ENTRY_KEY
from tests.support.paths import STORED

MODEL_PATH = STORED / "v6-counts.onnx"


def run_info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False).stdout


def test_info_shows_provenance_as_text_and_json():
    assert re.search(r"preset +default\nseed +0\nsteps +3\n.*a  \(12\)\n +1  b  \(4\)", run_info(MODEL_PATH), re.DOTALL)
    provenance = json.loads(run_info(MODEL_PATH, "--json"))["provenance"]
    expected = {"cgan_version": "0.1.0", "preset": "default", "steps": 3, "images_per_class": [12, 4], "lineage": []}
    assert expected.items() <= provenance.items()
    assert json.loads(run_info(STORED / "v1-resnet.onnx", "--json"))["provenance"] is None


def test_info_shows_an_unfinished_run_and_its_ancestors_and_escapes_control_characters(tmp_path):
    values = {"cgan_version": "1", "source": "cgan", "preset": "\x1b[2J", "progress": 0.999, "collapsed": True}
    values["lineage"] = [{"weights_sha256": "ab" * 32, "steps": 4000}]
    (path := tmp_path / "m.onnx").write_bytes(
        ModelFile.read(STORED / "v1-resnet.onnx").add_entry(ENTRY_KEY, values).content
    )
    output = run_info(path)
    assert re.search(r"stopped at 99% .*\ncollapsed +yes.*\nfine-tuned from weights (ab){6} \(4,000 steps\)", output)
    assert "\x1b" not in output


def test_card_loads_in_huggingface_hub_and_its_example_runs(tmp_path):
    run_info(MODEL_PATH, "--card", tmp_path / "README.md")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("cgan", "unconditional-image-generation")
    assert "| Steps | 3 |" in card.text and "| 1 | b | 4 |" in card.text
    code, namespace = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {}
    exec(code.replace("hf://OWNER/REPO", str(STORED)), namespace)
    assert namespace["images"].shape == (2, 8, 8, 1)


def test_card_of_a_paired_model_without_provenance():
    card = ModelCard(render_model_card(ModelFile.read(STORED / "v3-mask.onnx")))
    assert card.data.pipeline_tag == "image-to-image"
    assert "does not record" in card.text and "inputs=inputs" in card.text and "## Classes" not in card.text


def test_class_names_stay_text_in_the_card():
    names = [
        "<img src=x>",
        "a|b",
        "a\\|b",
        "**b** _i_ ~~s~~ `c`",
        "![x](http://a.b)",
        "&amp;",
        "{title}",
        "猫",
        "\n---\nx: 1",
    ]
    model = ModelFile.read(STORED / "v1-resnet.onnx")
    model = replace(model, name='"\n```\n<b>.onnx', metadata=replace(model.metadata, classes=tuple(names)))
    card = ModelCard(render_model_card(model))
    assert set(card.data.to_dict()) == {"library_name", "pipeline_tag", "tags"} and "<b>" not in card.text
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(card.text)
    cells = re.findall(r"<td>([^<]*)</td>", page.partition("<h2>Classes</h2>")[2])
    assert [html.unescape(cell) for cell in cells[1::2]] == [*names[:-1], repr(names[-1])]


def test_card_overwrites_nothing_without_force(tmp_path):
    (card_path := tmp_path / "README.md").write_text("mine")
    for arguments, message in [
        ([MODEL_PATH, "--card", card_path], "Add --force"),
        ([MODEL_PATH, "--card", tmp_path / "m.onnx", "--force"], "ends in .md"),
        ([STORED / "v6-counts.pt", "--card", card_path, "--force"], "is a checkpoint"),
        ([MODEL_PATH, "--force"], "only to --card"),
    ]:
        with pytest.raises(InputError, match=message):
            run_info(*arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    run_info(MODEL_PATH, "--card", card_path, "--force")
    assert card_path.read_text().startswith("---\n")
