import copy
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from cgan_base.errors import CganError, InputError
from cgan_cli.main import app
from cgan_data.lineage import Lineage
from cgan_export import export, targets
from cgan_serve import Sampler
from cgan_serve.runtime.session import open_session
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.networks import ResNet, calibrate_batch_norm, get_max_pixel_difference, run_to_pixels
from tests.support.paths import ROOT, STORED

Z = np.random.default_rng(1).standard_normal((6, 8), np.float32)
LABELS = np.array([2, 0, 1, 1, 0, 2])


def test_model_is_standard_onnx_and_matches_pytorch(generator, model):
    onnx.checker.check_model(model, full_check=True)
    proto = onnx.load(model)
    assert (proto.ir_version, [(entry.domain, entry.version) for entry in proto.opset_import]) == (8, [("", 18)])
    assert [entry.key for entry in proto.metadata_props] == ["cgan.reference", "cgan.provenance", "cgan", "cgan.sha256"]
    assert not {node.op_type for node in proto.graph.node} & {"Conv", "BatchNormalization", "Resize"}
    assert list(model.parent.iterdir()) == [model]
    (images,) = open_session(model.read_bytes(), "model").run(["image"], {"z": Z, "label": LABELS})
    assert images.dtype == np.uint8
    assert get_max_pixel_difference(images, run_to_pixels(generator, Z, LABELS)) <= 1


def test_model_contains_no_local_path(model):
    assert b"networks.py" not in model.read_bytes()
    assert str(ROOT).encode() not in model.read_bytes()


@pytest.mark.parametrize("label", [-1, -3, 3])
def test_graph_fails_on_label_out_of_range(model, label):
    with pytest.raises(Exception, match="out of data bounds"):
        open_session(model.read_bytes(), "model").run(None, {"z": Z[:1], "label": np.array([label])})


def test_portable_target_with_float32_output_and_default_truncation(tmp_path):
    generator = calibrate_batch_norm(ResNet(classes=3, widths=(12, 8)))
    report = export(
        generator, tmp_path / "m.onnx", z_dim=8, classes=3, target="portable", output="float32", truncation=0.5
    )
    op_types = [node.op_type for node in onnx.load(report.path).graph.node]
    assert op_types.count("Conv") == 4 and "BatchNormalization" not in op_types
    assert report.rewrites["conditional batch norms folded into a scale and shift per class"] == 2
    sampler = Sampler(report.path)
    expected = generator(torch.from_numpy(Z), torch.from_numpy(LABELS)).detach().numpy()
    np.testing.assert_allclose(sampler.sample(LABELS, z=Z), expected, atol=1e-4, strict=True)
    default_images = sampler.sample(LABELS, seed=1)
    np.testing.assert_array_equal(default_images, sampler.sample(LABELS, seed=1, truncation=0.5))
    assert np.abs(default_images - sampler.sample(LABELS, seed=1, truncation=np.inf)).max() > 0.1


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_folded_and_module_is_unchanged(wrap, tmp_path):
    network = calibrate_batch_norm(ResNet(classes=3, widths=(12, 8), base=(7, 3), channels=1, wrap=wrap)).train()
    initial_state, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    report = export(network, tmp_path / "m.onnx", z_dim=8, classes=3)
    assert report.rewrites["3x3 convolutions computed with the Winograd algorithm"] == 2
    assert network.training and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(network.state_dict(), initial_state, rtol=0, atol=0)
    expected = run_to_pixels(network.eval(), Z, LABELS)
    assert get_max_pixel_difference(Sampler(report.path).sample(LABELS, z=Z), expected) <= 1


class Dcgan(nn.Module):
    """A DCGAN-style generator with a one-hot label and sigmoid output."""

    classes = 3

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(11, 8, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.ConvTranspose2d(8, 1, 4, 2, 1)
        )

    def forward(self, noise, y, unused=None):
        return self.layers(torch.cat([noise, nn.functional.one_hot(y, 3)], dim=1)[:, :, None, None]).sigmoid()


def test_sigmoid_generator_requires_range_option(tmp_path):
    network = calibrate_batch_norm(Dcgan())
    with pytest.raises(InputError, match="never negative"):
        export(network, tmp_path / "m.onnx", z_dim=8, classes=3)
    export(network, tmp_path / "m.onnx", z_dim=8, classes=3, range="sigmoid")
    images = Sampler(tmp_path / "m.onnx").sample(LABELS, z=Z)
    assert get_max_pixel_difference(images, run_to_pixels(network, Z, LABELS, low=0)) <= 1


class EmbeddingGenerator(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(class_count, 8), nn.Linear(8, 3 * 4 * 4)

    def forward(self, z, label):
        return self.linear(z + self.embedding(label)).view(-1, 3, 4, 4).tanh()


def test_error_in_one_class_fails_verification_and_keeps_previous_file(tmp_path, monkeypatch):
    def corrupt_one_class(editor):
        table = np.zeros((60, 1, 1, 1))
        table[41] = 0.03
        editor.graph.outputs[0] = editor.add_op("Add", editor.graph.outputs[0], editor.gather_by_label(table))
        return {}

    monkeypatch.setitem(targets.TARGETS, "cpu", (corrupt_one_class,))
    path = tmp_path / "m.onnx"
    path.write_bytes(b"previous")
    with pytest.raises(CganError, match=r"differs from PyTorch .* class '41'"):
        export(EmbeddingGenerator(60), path, z_dim=8, classes=60)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"previous"


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (lambda x: 9 * x, "outside"),
        (lambda x: x * torch.nan, "nan"),
        (lambda x: x.tanh().flatten(1), r"\[N, C, H, W\]"),
        (lambda x: (x.tanh(),), "not tuple"),
        (lambda x: (x + torch.randn_like(x)).tanh(), "different images"),
        (lambda x: (x - x.mean(0)).tanh(), "different images"),
        (lambda x: x.tanh() if x.sum() > -1e9 else x, "cannot trace"),
    ],
)
def test_module_with_invalid_or_nondeterministic_output_is_rejected(activation, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(
            calibrate_batch_norm(ResNet(classes=3, widths=(4, 4), last=activation)),
            tmp_path / "m.onnx",
            z_dim=8,
            classes=3,
        )


def test_batch_norm_without_running_statistics_is_rejected(tmp_path):
    network = ResNet(classes=3)
    network.blocks[1].norm2.norm = nn.BatchNorm2d(8, track_running_stats=False)
    with pytest.raises(InputError, match=r"blocks\.1\.norm2\.norm keeps no running statistics"):
        export(network, tmp_path / "m.onnx", z_dim=8, classes=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z_dim": 9}, "Check z_dim"),
        ({"classes": 4}, "Check z_dim and classes"),
        ({"z_dim": None}, "requires path, z_dim and classes"),
        ({"classes": ["a", "b", "a"]}, "repeat: 'a'"),
        ({"target": "portible"}, "Did you mean 'portable'"),
        ({"precision": "bf16"}, "Unknown precision"),
        ({"noise": "rand"}, "Unknown noise 'rand'.*'uniform01'"),
        ({"arguments": "z,onehot"}, "Did you mean 'z,one-hot'"),
        ({"truncation": 0}, "above 0"),
        ({"path": "ckpt.pt"}, r"must end in \.onnx"),
    ],
)
def test_invalid_argument_is_named_in_error(generator, changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        export(generator, **{"path": "m.onnx", "z_dim": 8, "classes": 3} | changes)
    assert not list(tmp_path.iterdir())


def test_single_image_model_has_fewer_operators_and_keeps_stride_2_convolutions(tmp_path, cached_tracing):
    def export_op_types(network, **options):
        path = export(network, tmp_path / "m.onnx", z_dim=8, classes=3, range="tanh", **options).path
        expected = run_to_pixels(network, Z[:1], LABELS[:1])
        assert get_max_pixel_difference(Sampler(path).sample(LABELS[:1], z=Z[:1]), expected) <= 1
        return [node.op_type for node in onnx.load(path).graph.node]

    wide, transposed = calibrate_batch_norm(ResNet(classes=3, widths=(256, 256))), calibrate_batch_norm(Dcgan())
    assert len(export_op_types(wide, single=True)) < len(export_op_types(wide)) / 2
    transposed.layers[-1] = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Conv2d(8, 1, 1))
    assert "ConvTranspose" in export_op_types(transposed, single=True) and "ConvTranspose" not in export_op_types(
        transposed
    )


def test_collapsed_run_needs_force_and_its_model_carries_the_split_rule_and_lineage(tmp_path):
    stored = Checkpoint.load(STORED / "v1-plain.pt")
    ancestor = {"fingerprint": "f", "weights_sha256": "w", "steps": 3}
    lineage = Lineage(ancestors=(ancestor,), ancestor_hashes=np.array([5, 2**63], np.uint64))
    split_rule, run = {"version": 2, "holdout": 0.25}, {"step": 40, "progress": 0.999, "collapsed": stored.classes[:1]}
    replace(stored, run=run, split_rule=split_rule, lineage=lineage).save(path := tmp_path / "ckpt.pt")
    with pytest.raises(InputError, match=r"Training collapsed .* --force"):
        export(path)
    assert list(tmp_path.iterdir()) == [path]

    result = CliRunner().invoke(app, ["export", str(path), "--force"], catch_exceptions=False)
    assert "Warning: Training collapsed" in result.stderr
    assert "Warning: The run is unfinished: it is at step 40, 99% of its budget" in result.stderr
    metadata = Sampler(tmp_path / "ckpt.onnx").metadata
    assert (metadata.format_version, metadata.split_rule, metadata.lineage) == (3, split_rule, lineage.to_dict())
