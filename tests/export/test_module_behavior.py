"""What export determines by running a caller's module: its inputs, noise, output range and state."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from typer.testing import CliRunner

from cgan_base.errors import InputError
from cgan_cli.main import app
from cgan_export import export, pipeline
from cgan_export.output_range import resolve_black_level
from cgan_export.tracing.module_state import find_mutated_tensors
from cgan_serve import Sampler
from cgan_serve.model_file import noise
from tests.support.networks import get_max_pixel_difference, run_to_pixels

Z_DIM = 8


class Generator(nn.Module):
    def __init__(self, class_count=3):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(class_count, Z_DIM), nn.Linear(Z_DIM, 64)
        self.joint = nn.Linear(Z_DIM + class_count, Z_DIM)

    def decode(self, code):
        return self.linear(code).view(-1, 1, 8, 8).tanh()

    def forward(self, z, label):
        return self.decode(z + self.embedding(label))


def create_generator(forward, class_count=3):
    return type("Custom", (Generator,), {"forward": forward})(class_count)


def encode_one_hot(labels, class_count=3):
    return functional.one_hot(labels, class_count).float()


class TracingReached(Exception):
    """Carries the generator that export would trace."""


@pytest.fixture
def prepare_generator(monkeypatch, tmp_path):
    """Runs `export` up to tracing, which takes a second, and returns the module that it would trace."""

    def stop_export(module, _inputs):
        raise TracingReached(module)

    def run_until_tracing(module, classes=3, **options):
        with pytest.raises(TracingReached) as stop:
            export(module, tmp_path / "m.onnx", z_dim=Z_DIM, classes=classes, **options)
        return stop.value.args[0]

    monkeypatch.setattr(pipeline, "trace_module", stop_export)
    return run_until_tracing


@pytest.mark.parametrize("class_count", [2, 7, Z_DIM, 24])
@pytest.mark.parametrize(
    ("forward", "is_one_hot", "is_label_first"),
    [
        (lambda self, a, b: self.decode(a + self.embedding(b)), False, False),
        (lambda self, a, b: self.decode(b + self.embedding(a)), False, True),
        (lambda self, y, x: self.decode(y + self.embedding(x)), False, False),
        (lambda self, a, b: self.decode(a + self.embedding(b.long())), False, False),
        (lambda self, z, b: self.decode(z + self.embedding(b.argmax(1))), True, False),
        (lambda self, z, b: self.decode(z + self.embedding(b.argmax(-1))), True, False),
        (lambda self, a, y: self.decode(a + y.float() @ self.embedding.weight), True, False),
        (lambda self, x, c: self.decode(self.joint(torch.cat([x, c], 1))), True, False),
        (lambda self, labels, noise: self.decode(self.joint(torch.cat([noise, labels], 1))), True, True),
    ],
)
def test_input_format_is_detected(forward, is_one_hot, is_label_first, class_count, prepare_generator):
    module = create_generator(forward, class_count)
    z, labels = torch.randn(class_count, Z_DIM), torch.arange(class_count)
    arguments = z, encode_one_hot(labels, class_count) if is_one_hot else labels
    expected = module(*arguments[:: -1 if is_label_first else 1])
    torch.testing.assert_close(prepare_generator(module, class_count, range="tanh")(z, labels), expected)


def test_ambiguous_argument_order_must_be_specified(prepare_generator):
    module = create_generator(lambda self, a, b: self.decode(self.joint(torch.cat([a, b], 1))))
    with pytest.raises(InputError, match="--arguments z,one-hot or --arguments one-hot,z"):
        prepare_generator(module)
    z, labels = torch.randn(3, Z_DIM), torch.arange(3)
    actual = prepare_generator(module, arguments="one-hot,z")(z, labels)
    torch.testing.assert_close(actual, module(encode_one_hot(labels), z))


def test_data_parallel_does_not_hide_the_argument_names(prepare_generator):
    module = create_generator(lambda self, label, z: self.decode(self.joint(torch.cat([z, label], 1))))
    assert prepare_generator(nn.DataParallel(module)).input_format.arguments == "one-hot,z"


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, z, y: self.decode(z), "ignores the label: labels 0 and 1"),
        (lambda self, a, b: self.decode(a + 0 * self.embedding(b)), "ignores the label"),
        (lambda self, z, y: self.decode(z + self.embedding(y.clamp(max=1))), "ignores the label: labels 1 and 2"),
        (lambda self, z, y: self.decode(self.embedding(y)), "ignores z"),
    ],
)
def test_module_that_ignores_an_input_needs_force(forward, message, prepare_generator):
    with pytest.raises(InputError, match=f"{message}.*--force"):
        prepare_generator(create_generator(forward))
    assert prepare_generator(create_generator(forward), force=True).input_format.arguments == "z,index"


class FunctionalNorm(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.register_buffer("stored_mean", torch.zeros(channel_count))
        self.register_buffer("stored_var", torch.ones(channel_count))

    def forward(self, x):
        return functional.batch_norm(x, self.stored_mean, self.stored_var, training=self.training)


class ManualNorm(FunctionalNorm):
    def forward(self, x):
        return (x - self.stored_mean) / self.stored_var.sqrt()


class NormalizedGenerator(Generator):
    def __init__(self, norm_type=nn.BatchNorm1d):
        super().__init__()
        self.stem, self.first_norm, self.second_norm = nn.Linear(Z_DIM, Z_DIM), norm_type(Z_DIM), norm_type(Z_DIM)

    def forward(self, z, label):
        return self.decode(self.second_norm(20 * self.first_norm(self.stem(z)) + 9 * self.embedding(label) + 30))


@pytest.mark.parametrize("norm_type", [nn.BatchNorm1d, FunctionalNorm])
def test_statistics_that_were_never_accumulated_are_measured(norm_type, prepare_generator):
    module, z, labels = NormalizedGenerator(norm_type), torch.rand(3000, Z_DIM), torch.arange(3000) % 3
    actual = prepare_generator(module, noise="uniform01")(z, labels)
    assert (module.eval()(z, labels).abs() > 0.99).float().mean() > 0.5  # The caller's module still saturates.
    assert (actual - module.train()(z, labels)).abs().mean() < 0.03


def test_statistics_that_cannot_be_measured_are_rejected_if_they_are_used(prepare_generator):
    with pytest.raises(InputError, match="statistics of first_norm, second_norm were never accumulated"):
        prepare_generator(NormalizedGenerator(ManualNorm))
    module = Generator()
    module.unused = ManualNorm(3)
    torch.testing.assert_close(prepare_generator(module).generator.state_dict(), module.state_dict())


@pytest.mark.parametrize(("distribution", "low"), [("uniform", -1), ("uniform01", 0)])
def test_statistics_of_uniform_noise_contradict_the_default(distribution, low, prepare_generator):
    module = NormalizedGenerator()
    for _ in range(80):
        module(torch.empty(64, Z_DIM).uniform_(low, 1), torch.randint(3, (64,)))
    with pytest.raises(InputError, match=f"--noise {distribution} or --noise normal"):
        prepare_generator(module)
    for specified_noise in (distribution, "normal"):
        torch.testing.assert_close(
            prepare_generator(module, noise=specified_noise).generator.state_dict(), module.state_dict()
        )


def test_noise_option_reaches_the_sampler(tmp_path):
    module = create_generator(lambda self, y, z: self.decode(z + self.embedding(y.argmax(1))))
    path = export(module, tmp_path / "m.onnx", z_dim=Z_DIM, classes=3, noise="uniform01", truncation=0.5).path
    z = noise.generate_uniform_noise([noise.NoiseRange(4, 0, 3, None)], Z_DIM, 0.25, 0.75)
    expected = run_to_pixels(module, encode_one_hot(torch.arange(3)), z)
    assert get_max_pixel_difference(Sampler(path).sample([0, 1, 2], seed=4), expected) <= 1


def test_command_prints_the_assumed_noise_and_the_measured_statistics(tmp_path):
    torch.save({"state_dict": NormalizedGenerator().state_dict(), "best_fid": np.float64(9)}, tmp_path / "w.pt")
    options = ["--module", f"{__file__}:NormalizedGenerator", "--z-dim", "8", "--classes", "3"]
    result = CliRunner().invoke(app, ["export", str(tmp_path / "w.pt"), *options], catch_exceptions=False)
    assert "Assumed, since the file does not say: --noise normal" in result.stdout
    assert "statistics of first_norm, second_norm were never accumulated. Export measured them" in result.stderr
    assert np.isin(Sampler(tmp_path / "w.onnx").sample([0, 1, 2] * 20, seed=0), (0, 255)).mean() < 0.01


def test_tanh_trained_on_the_unit_range_needs_its_range_and_is_clipped(tmp_path):
    module = Generator()
    module.linear.weight.data *= 0.05
    module.linear.bias.data = torch.tensor([0.0, 0, 0, 2]).repeat(16)
    options = {"path": tmp_path / "m.onnx", "z_dim": Z_DIM, "classes": 3}
    with pytest.raises(InputError, match=r"trained on images in \[0, 1\].*--range sigmoid"):
        export(module, **options)
    z, labels = torch.randn(3, Z_DIM), torch.arange(3)
    actual = Sampler(export(module, **options, range="sigmoid", output="float32").path).sample(labels, z=z.numpy())
    assert module(z, labels).min() < -0.02
    np.testing.assert_allclose(actual, 2 * module(z, labels).detach().clamp(min=0) - 1, atol=1e-5)


@pytest.mark.parametrize("values", [[-1, 1, 1, 1, 1, 1, 1, 1], [-0.3, 0.3], [-0.45, -0.4, 0.6]])
def test_signed_output_is_tanh_and_contradicts_sigmoid(values):
    assert resolve_black_level(np.array(values), None) == -1
    with pytest.raises(InputError, match=r"outside \[0, 1\].*--range tanh"):
        resolve_black_level(np.array(values), "sigmoid")


def test_heavy_undershoot_around_black_is_not_detected_as_signed_output():
    rng = np.random.default_rng(0)
    half_black = np.tanh(rng.normal(np.resize([0, 1.2], 4000), 0.35))
    assert half_black.min() < -0.7 and resolve_black_level(half_black, "sigmoid") == 0
    with pytest.raises(InputError, match="trained on images in"):
        resolve_black_level(half_black, None)
    low_contrast = np.tanh(rng.normal(0.15, 0.22, 4000))
    assert resolve_black_level(low_contrast, None) == -1


class PowerIteration(nn.Module):
    """Hand-written spectral norm, which updates `u` in eval mode too. `u` has not converged."""

    def __init__(self, update):
        super().__init__()
        self.update, self.conv = update, nn.Conv2d(32, 32, 3, padding=1)
        self.raw_weight = self.conv._parameters.pop("weight")
        self.register_buffer("u", torch.randn(32))

    def forward(self, x):
        matrix = self.raw_weight.flatten(1)
        v = functional.normalize(matrix.data.T @ self.u.data, dim=0)
        u = functional.normalize(matrix.data @ v, dim=0)
        if self.update == "assign_data":
            self.u.data = u
        elif self.update == "copy":
            self.u.data.copy_(u)
        else:
            self.u = u
        self.conv.weight = self.raw_weight / (self.u @ matrix @ v)
        return self.conv(x)


class SpectralGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.stem, self.head = nn.Embedding(3, Z_DIM), nn.Linear(Z_DIM, 512), nn.Conv2d(32, 3, 1)
        self.body = nn.Sequential(*map(PowerIteration, ["assign_data", "copy", "assign_buffer"]))

    def forward(self, z, label):
        return (9 * self.head(self.body(self.stem(z + self.embedding(label)).view(len(z), 32, 4, 4)))).tanh()


def test_write_that_leaves_a_converged_value_unchanged_is_detected():
    module = PowerIteration("copy")
    module.u.copy_(torch.eye(32)[0])
    module.raw_weight.data = torch.eye(32, 288).view(32, 32, 3, 3)
    assert find_mutated_tensors(module, torch.zeros(1, 32, 4, 4)) == ["u"]


def test_hand_written_spectral_norm_is_folded_at_its_first_step(tmp_path):
    module = SpectralGenerator()
    state = copy.deepcopy(module.state_dict())
    path = export(module, tmp_path / "m.onnx", z_dim=Z_DIM, classes=3, target="portable").path
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert "len" not in globals()
    assert not {node.op_type for node in onnx.load(path).graph.node} & {"Div", "ReduceL2"}
    z, labels = torch.randn(3, Z_DIM), torch.arange(3)
    images = Sampler(path).sample(labels, z=z.numpy())
    assert get_max_pixel_difference(images, run_to_pixels(module, z, labels)) <= 1
    assert get_max_pixel_difference(images, run_to_pixels(module, z, labels)) > 1  # The module has taken a second step.
