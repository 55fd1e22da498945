"""Other projects' checkpoints: files that they wrote, if available, and many synthetic configurations."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from typer.testing import CliRunner

from cgan_base.errors import InputError
from cgan_cli.main import app
from cgan_data.images.transforms import to_pixels
from cgan_export import export
from cgan_export.sources.importers import import_checkpoint
from cgan_export.sources.importers.assembly import ImportOverrides
from cgan_export.sources.loader import SourceOptions, load_source
from cgan_serve import Manifest, Sampler, generate
from cgan_serve.model_file import noise
from cgan_serve.model_file.provenance import read_provenance
from cgan_train.storage.safe_load import read_tensor_file, read_tensors
from tests.support import foreign
from tests.support.networks import get_max_pixel_difference
from tests.support.paths import ROOT

CHECKPOINT_DIRECTORY = ROOT.parent / "shared" / "checkpoints"
CHECKPOINT_PATHS = sorted([*CHECKPOINT_DIRECTORY.glob("*/*.pth"), *CHECKPOINT_DIRECTORY.glob("*/*.bin")])
SKIPPED_CASE = pytest.param(None, marks=pytest.mark.skip(reason="the other projects' checkpoints are not available"))
parametrize_real_checkpoints = pytest.mark.parametrize(
    "path", CHECKPOINT_PATHS or [SKIPPED_CASE], ids=lambda path: path and path.parent.name
)
DEEP_LAYERS = [(False, 16, 16), (True, 16, 8), (True, 8, 4), (False, 4, 2), (False, 2, 1)]


@torch.no_grad()
def accumulate_statistics(network):
    network(torch.randn(16, network.z_dim), torch.arange(16) % network.classes)
    return network.eval()


@torch.no_grad()
def assert_import_matches(network, content, path=Path("G.pth"), **overrides):
    imported = import_checkpoint(path, content, ImportOverrides(**overrides))
    assert (imported.architecture.z_dim, imported.architecture.classes) == (network.z_dim, network.classes)
    z, label = torch.randn(network.classes, network.z_dim), torch.arange(network.classes)
    torch.testing.assert_close(imported.generator.eval()(z, label), network(z, label), atol=2e-4, rtol=0)
    return imported


def run_with_openvino(path, feed):
    sys.modules["openvino.tools.ovc"] = None  # Its converter would send usage data.
    import openvino

    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)[0]


@parametrize_real_checkpoints
def test_real_checkpoint_reproduces_its_projects_images(path, tmp_path, cached_tracing):
    expected, is_deep = np.load(path.with_name("expected.npz")), path.suffix == ".bin"
    # The 128 px networks are slow to export, so they use only one target.
    for target in ["cpu"] if path.parent.name.endswith("128") else ["cpu", "portable"]:
        report = export(path, tmp_path / "m.onnx", target=target, output="float32", truncation=0.4 if is_deep else None)
        outputs = [Sampler(report.path).sample(expected["label"], z=expected["z"])]
        if target == "portable":
            outputs.append(run_with_openvino(report.path, {"z": expected["z"], "label": expected["label"]}))
        for images in outputs:
            np.testing.assert_allclose(
                images, expected["image"], atol=5e-4 if is_deep else 1e-4, rtol=0, err_msg=target
            )


@parametrize_real_checkpoints
def test_real_checkpoint_with_any_missing_key_is_rejected(path):
    content = read_tensors(path)
    state = content.get("state_dict", content.get("model_state_dict", content))
    # One key of each kind, except those that are stored only for logging.
    keys_by_kind = {"".join(filter(str.isalpha, key)): key for key in state if not key.endswith(("tracked", "sv0"))}
    for key in keys_by_kind.values():
        with pytest.raises(InputError, match=r"missing|shape|unexpected keys"):
            import_checkpoint(
                path, {name: state[name] for name in state if name != key}, ImportOverrides(truncation=0.4)
            )


@st.composite
def network_factories(draw):
    widths = draw(st.lists(st.sampled_from([8, 16, 24]), min_size=2, max_size=5))
    attention = draw(st.sets(st.integers(0, min(len(widths) - 2, 2))))
    torch.manual_seed(draw(st.integers(0, 99)))
    return partial(foreign.BigGan, widths, 60, draw(st.integers(1, 13)), attention=attention)


@given(network_factories(), st.sampled_from([0, 5, 12]), st.booleans(), st.booleans())
@settings(max_examples=25)
def test_any_studiogan_configuration(make_network, shared, spectral, tables):
    network = accumulate_statistics(make_network(shared=shared, hierarchical=bool(shared), eps=1e-4))
    assert_import_matches(network, foreign.convert_to_studiogan(network, spectral, tables and not shared))


@given(
    network_factories(),
    st.sampled_from([(0, False), (7, False), (7, True), (20, True)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([3, 4]),
)
@settings(max_examples=25)
def test_any_biggan_pytorch_configuration(make_network, embedding, spectral, mybn, bottom):
    network = make_network(shared=embedding[0], hierarchical=embedding[1], bottom=bottom)
    network = accumulate_statistics(foreign.scale_to_unit_spectral_estimate(network) if spectral else network)
    assert_import_matches(network, foreign.convert_to_biggan_pytorch(network, spectral, mybn))


def test_biggan_pytorch_checkpoint_from_tf_hub_uses_its_own_eps():
    network = foreign.BigGan([8, 8, 8], 12, 3, shared=4, hierarchical=True, eps=1e-4, last_eps=1e-5)
    state = foreign.convert_to_biggan_pytorch(
        accumulate_statistics(foreign.scale_to_unit_spectral_estimate(network)), spectral=True
    )
    assert assert_import_matches(network, {key: state[key] for key in state if "sv0" not in key}).assumed.eps == 1e-4


@pytest.mark.parametrize(("block_count", "attention", "bottom"), [(3, [], 4), (5, [], 2), (3, [1], 6), (5, [2], 1)])
def test_mimicry_cgan_pd_and_sagan(block_count, attention, bottom):
    widths = [16, *[8] * block_count]
    network = accumulate_statistics(
        foreign.BigGan(widths, 9, 4, attention=attention, bottom=bottom, upsampling="bilinear")
    )
    assert_import_matches(network, foreign.convert_to_mimicry(network, spectral=bool(attention)))


@pytest.mark.parametrize(
    ("attention", "truncation", "row_indices", "row_weights"),
    [
        (-1, 0.4, (20, 20), (1, 0)),
        (0, 1, (50, 50), (1, 0)),
        (2, 0.415, (20, 21), (0.75, 0.25)),
        (3, 0.14, (8, 7), (1, 0)),
    ],
)
def test_biggan_deep_interpolates_statistics_like_its_project(
    attention, truncation, row_indices, row_weights, tmp_path
):
    network = accumulate_statistics(foreign.BigGanDeep(DEEP_LAYERS, 4, 6, 5, attention))
    state = foreign.convert_to_pretrained_biggan(network, tmp_path, row_indices, row_weights)
    assert_import_matches(network, state, tmp_path / "pytorch_model.bin", truncation=truncation)


@pytest.fixture(scope="module")
def deep_checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    directory, network = (
        tmp_path_factory.mktemp("deep"),
        accumulate_statistics(foreign.BigGanDeep([(True, 2, 2), (False, 2, 1)], 12, 6, 3, -1)),
    )
    return network, foreign.save_checkpoint(
        foreign.convert_to_pretrained_biggan(network, directory), directory / "pytorch_model.bin"
    )


def test_biggan_deep_uses_scaled_noise_and_rejects_other_truncations(deep_checkpoint, tmp_path):
    network, path = deep_checkpoint
    sampler = Sampler(export(path, tmp_path / "m.onnx", truncation=0.4).path)
    provenance = read_provenance(sampler.model)
    assert (provenance.source, provenance.steps, provenance.lineage) == ("pytorch-pretrained-BigGAN", None, None)
    z = 0.4 * noise.generate_normal_noise(5, np.arange(3), 6, truncation=2)
    expected = to_pixels(network(torch.from_numpy(z), torch.arange(3)).detach().numpy())
    generate(sampler.model, tmp_path / "set", n=3, seed=5, format="npz")
    for images in (
        sampler.sample([0, 1, 2], seed=5),
        next(sampler.batches(3, seed=5, truncation=0.4))[0],
        np.load(tmp_path / "set" / "train-00000.npz")["images"],
        Manifest.read(tmp_path / "set").remake(sampler.model, 0, 3)[0],
    ):
        assert get_max_pixel_difference(images, expected) <= 1
    with pytest.raises(InputError, match=r"those of truncation 0\.4"):
        sampler.sample(0, truncation=0.5)


def test_biggan_deep_needs_its_truncation_and_config(deep_checkpoint, tmp_path):
    path = tmp_path / "x-pytorch_model.bin"
    path.write_bytes(deep_checkpoint[1].read_bytes())
    with pytest.raises(InputError, match=r"needs x-config\.json in the same directory"):
        export(path, truncation=0.4)
    config = deep_checkpoint[1].with_name("config.json").read_text()
    for text, truncation, message in [
        (config, None, "--truncation 0.4"),
        (config, 1.5, "up to 1"),
        ("{", 0.4, "not a valid BigGAN-deep config"),
        (config.replace('"channel_width": 12', '"channel_width": 8'), 0.4, "has the shape"),
        (config.replace("-1", "1"), 0.4, "snconv1x1_theta.weight is missing"),
    ]:
        (tmp_path / "x-config.json").write_text(text)
        with pytest.raises(InputError, match=message):
            export(path, truncation=truncation)


def test_command_prints_detected_architecture_and_accepts_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = foreign.BigGan(
        [8, 8, 8], 12, 2, shared=4, hierarchical=True, attention=[0], eps=0.1, activation=functional.elu
    )
    state = foreign.convert_to_studiogan(accumulate_statistics(network))["state_dict"]
    foreign.save_checkpoint({f"module.{key}": tensor for key, tensor in state.items()}, tmp_path / "G.safetensors")
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    command = "export G.safetensors --classes names.txt --eps 0.1 --activation elu"
    stdout = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert (
        "StudioGAN generator: 16 px, 2 blocks, widths 8, 8, 8; attention at 8 px; 2 classes, z_dim 12, split 3 x 4"
        in stdout
    )
    assert "--eps 0.1 --activation elu --upsampling nearest" in stdout
    assert "conditional batch norms folded into a scale and shift per image: 4" in stdout
    z = torch.randn(2, 12)
    expected = to_pixels(network(z, torch.tensor([1, 0])).detach().numpy())
    assert get_max_pixel_difference(Sampler(tmp_path / "G.onnx").sample(["dog", "cat"], z=z.numpy()), expected) <= 1


def test_legacy_torch_format_and_fp16_weights_are_read(tmp_path):
    network = accumulate_statistics(foreign.BigGan([8, 8], 4, 2)).half().float()
    state = {key: tensor.half() for key, tensor in foreign.convert_to_biggan_pytorch(network).items()}
    torch.save(state, tmp_path / "G.pth", _use_new_zipfile_serialization=False)
    assert_import_matches(network, read_tensors(tmp_path / "G.pth"))


class CreatesFile:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_objects_beside_the_weights_are_skipped_and_not_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = accumulate_statistics(foreign.BigGan([8, 8], 4, 2))
    torch.save(
        foreign.convert_to_biggan_pytorch(network) | {"best_fid": np.float64(9.5), "hook": CreatesFile()}, "G.pth"
    )
    assert_import_matches(network, read_tensor_file(Path("G.pth")).content)
    assert not Path("ran").exists()


DUMMY_TENSOR = torch.ones(1, 1)
CROSS_REPLICA_STATE = foreign.convert_to_biggan_pytorch(foreign.BigGan([8, 8], 4, 2)) | {
    "blocks.0.0.bn1.bn.running_mean": DUMMY_TENSOR
}


@pytest.mark.parametrize(
    ("modify", "options", "message"),
    [
        (lambda state: state | {"info_mix_linear.weight": DUMMY_TENSOR}, {}, "unexpected keys: info_mix_linear.weight"),
        (lambda state: state | {"conv2d5.bias": torch.ones(2)}, {}, r"conv2d5.bias has the shape \[2\], not \[3\]"),
        (lambda state: state | {"bn4.bias": torch.full((8,), torch.nan)}, {}, "NaN or infinity in bn4.bias"),
        (lambda state: {k: v for k, v in state.items() if "blocks.0" not in k}, {}, "blocks.0.0.* is missing"),
        (lambda _: torch.nn.Linear(1, 1), {}, r"pickled torch.nn.modules.linear.Linear object.*state_dict\(\)"),
        (
            lambda _: {"linear1.weight": DUMMY_TENSOR, "blocks.0.0.conv2d1.weight": DUMMY_TENSOR},
            {},
            "StudioGAN discriminator",
        ),
        (lambda _: {"embed.u0": DUMMY_TENSOR, "linear.weight": DUMMY_TENSOR}, {}, "BigGAN-PyTorch discriminator"),
        (lambda _: {"block1.c1.weight": DUMMY_TENSOR, "block2.c1.weight": DUMMY_TENSOR}, {}, "mimicry discriminator"),
        (
            lambda _: {"mapping.fc0.weight": DUMMY_TENSOR},
            {},
            r"not a supported generator checkpoint: its keys \(mapping.fc0.weight",
        ),
        (lambda _: CROSS_REPLICA_STATE, {}, "with cross_replica"),
        (lambda _: [DUMMY_TENSOR], {}, "not a supported generator checkpoint"),
        (dict, {"classes": ["a", "b"]}, "2 .* 3|3 .* 2"),
        (dict, {"z_dim": 5}, "has z_dim=40.*Remove --z-dim"),
        (dict, {"activation": "ReLu"}, "Did you mean 'relu'"),
        (dict, {"noise": "uniform"}, "--noise requires --module"),
        (dict, {"eps": 0}, "between 0 and 1"),
    ],
)
def test_invalid_checkpoint_or_option_is_named_in_error(modify, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = foreign.convert_to_studiogan(foreign.BigGan([8, 8, 8], 40, 3))["state_dict"]
    with pytest.raises(InputError, match=message):
        export(foreign.save_checkpoint(modify(state), tmp_path / "G.pth"), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["G.pth"]


def test_statistics_that_a_checkpoint_never_accumulated_are_measured(tmp_path):
    network = foreign.BigGan([8, 8], 4, 2)
    path = foreign.save_checkpoint(foreign.convert_to_biggan_pytorch(network), tmp_path / "G_ema.pth")
    options = dict.fromkeys(("z_dim", "classes", "range", "noise", "arguments", "module", "entry"))
    source = load_source(path, SourceOptions(**options, overrides=ImportOverrides(), force=False))
    assert "never accumulated" in source.warnings[0]
    z, labels = torch.randn(1000, 4), torch.arange(1000) % 2
    assert (source.generator(z, labels) - network.train()(z, labels)).abs().mean() < 0.02


def test_ambiguous_studiogan_keys_require_class_count():
    network = accumulate_statistics(foreign.BigGan([8, 8], 40, 40, eps=1e-4))
    with pytest.raises(InputError, match="add --classes 40"):
        assert_import_matches(network, foreign.convert_to_studiogan(network))
    assert_import_matches(network, foreign.convert_to_studiogan(network), class_count=40)
