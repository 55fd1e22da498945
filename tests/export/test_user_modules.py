"""Common ways of writing a conditional generator, from Python and through --module."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from typer.testing import CliRunner

from cgan_base.errors import InputError
from cgan_cli.main import app
from cgan_export import export
from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference, run_to_pixels

Z = torch.from_numpy(np.random.default_rng(1).standard_normal((4, 8), np.float32))
LABELS = torch.tensor([2, 0, 1, 1])
ONE_HOT = functional.one_hot(LABELS).float()


class TwoStemGenerator(nn.Module):
    """z and a one-hot label as 1x1 feature maps, each with its own transposed convolution."""

    arguments = Z[..., None, None], ONE_HOT[..., None, None]

    def __init__(self):
        super().__init__()
        self.noise, self.label = nn.ConvTranspose2d(8, 6, 4), nn.ConvTranspose2d(3, 6, 4)
        upsampling = nn.utils.spectral_norm(nn.ConvTranspose2d(12, 8, 4, 2, 1))
        self.body = nn.Sequential(
            nn.ReLU(), upsampling, nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, 2, 1)
        )

    def forward(self, z, label):
        return self.body(torch.cat([self.noise(z), self.label(label)], dim=1)).tanh()


class PixelShuffleGenerator(nn.Module):
    arguments = Z, LABELS

    def __init__(self):
        super().__init__()
        self.embedding, self.stem = nn.Embedding(3, 8), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8 * 9))
        self.body = nn.Sequential(
            nn.Conv2d(8, 32, 3, padding=1), nn.PixelShuffle(2), nn.PReLU(), nn.Dropout2d(),
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), nn.Conv2d(8, 1, 3, padding=1),
        )  # fmt: skip

    def forward(self, z, label):
        return self.body(self.stem(z * self.embedding(label)).view(len(z), 8, 3, 3)).tanh()


class ScatterGenerator(nn.Module):
    arguments = Z, LABELS[:, None]

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(11, 20), nn.BatchNorm1d(20, 0.8), nn.LeakyReLU(0.2), nn.Linear(20, 64))

    def forward(self, z, label):
        one_hot = torch.zeros(z.size(0), 3).scatter_(1, label, 1)
        return self.body(torch.cat([z, one_hot], -1)).view(z.size(0), 1, 8, 8).tanh()


class ConcatGenerator(nn.Module):
    arguments = Z, ONE_HOT

    def __init__(self, z_dim=8, *, classes=3):
        super().__init__()
        self.stem = nn.Linear(z_dim + classes, 6 * 16)
        self.body = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(6, 3, 3, padding=1), nn.Tanh())

    def forward(self, z, label):
        return self.body(self.stem(torch.cat([z, label], 1)).view(-1, 6, 4, 4))


@pytest.mark.parametrize("generator_type", [TwoStemGenerator, PixelShuffleGenerator, ScatterGenerator, ConcatGenerator])
def test_module_in_training_mode_is_exported_and_unchanged(generator_type, tmp_path):
    network = generator_type()
    network(*generator_type.arguments)
    initial_state = copy.deepcopy(network.state_dict())
    report = export(network, tmp_path / "m.onnx", z_dim=8, classes=3, range="tanh")
    assert all(layer.training for layer in network.modules())
    torch.testing.assert_close(network.state_dict(), initial_state, rtol=0, atol=0)
    images = Sampler(report.path).sample(LABELS.numpy(), z=Z.numpy())
    assert get_max_pixel_difference(images, run_to_pixels(network.eval(), *generator_type.arguments)) <= 1


USER_CODE = """
import argparse
import torch
from sizes import SIDE

argparse.ArgumentParser().parse_args()
print("loading")

class Generator(torch.nn.Module):
    def __init__(self, z_dim, classes=2):
        super().__init__()
        self.embedding, self.out = torch.nn.Embedding(classes, z_dim), torch.nn.Linear(z_dim, SIDE * SIDE)

    def forward(self, z, y):
        return self.out(z * self.embedding(y)).view(len(z), 1, SIDE, SIDE).sigmoid()

if __name__ == "__main__":
    raise SystemExit("This would train.")
"""


def make_state_dict(bias):
    return {
        "embedding.weight": torch.ones(3, 8),
        "out.weight": torch.zeros(64, 8),
        "out.bias": torch.full((64,), bias),
    }


@pytest.fixture
def module_spec(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "user.py").write_text(USER_CODE)
    (tmp_path / "code" / "sizes.py").write_text("SIDE = 8")
    monkeypatch.chdir(tmp_path)
    return "code/user.py:Generator(8, classes=3)"


def test_command_builds_user_class_and_finds_its_weights(module_spec):
    torch.save(
        {
            "epoch": 3,
            "G": make_state_dict(0.0),
            "state": {f"ema.module.{k}": v for k, v in make_state_dict(1.0).items()},
        },
        "w.pt",
    )
    options = (
        "--module",
        module_spec,
        "--z-dim",
        "8",
        "--classes",
        "3",
        "--entry",
        "state.ema.module",
        "--range",
        "sigmoid",
    )
    # These weights give a constant image, which needs --force.
    stdout = CliRunner().invoke(app, ["export", "w.pt", *options, "--force"], catch_exceptions=False).stdout
    assert "with the weights in state.ema.module" in stdout and "loading" not in stdout
    assert (Sampler("w.onnx").sample([0, 2]) == round(255 / (1 + np.exp(-1)))).all()
    assert sorted(path.name for path in Path("code").iterdir()) == ["sizes.py", "user.py"]


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (make_state_dict(0.0), {}, "never negative.*--range sigmoid"),
        ({"G": make_state_dict(0.0), "G_ema": make_state_dict(1.0)}, {}, "several matching state dicts: G, G_ema"),
        ({"G": make_state_dict(0.0)}, {"entry": "g"}, "Did you mean 'G'"),
        (make_state_dict(0.0) | {"extra": torch.ones(1)}, {}, "extra is unused"),
        ({"out.bias": torch.ones(3)}, {}, r"embedding.weight is missing.*out.bias has the shape \[3\], not \[64\]"),
        ([1], {}, "no state dict"),
        (make_state_dict(0.0), {"module": "code/user.py:Generator"}, "Pass its arguments in parentheses"),
        (make_state_dict(0.0), {"module": "code/user.py:generator"}, "Did you mean 'Generator'"),
        (make_state_dict(0.0), {"module": "code/user.py:Generator(open('x'))"}, "must be Python literals"),
        (make_state_dict(0.0), {"module": "code/user.py"}, "FILE.py:CLASS"),
        (make_state_dict(0.0), {"module": "missing.py:G"}, "missing.py does not exist"),
        (make_state_dict(0.0), {"z_dim": None}, "requires --z-dim and --classes"),
        (make_state_dict(0.0), {"eps": 0.1}, r"Remove eps=0.1 \(--eps\).*only to StudioGAN"),
    ],
)
def test_mismatched_weights_or_code_are_named_in_error(module_spec, content, changes, message):
    torch.save(content, "w.pt")
    with pytest.raises(InputError, match=message):
        export("w.pt", **{"module": module_spec, "z_dim": 8, "classes": 3} | changes)
