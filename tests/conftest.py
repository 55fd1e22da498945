import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings
from PIL import Image

from cgan_export import export
from cgan_serve import Sampler
from cgan_serve.runtime.session import get_cuda_unavailable_reason
from cgan_train import train
from cgan_train.config.loader import PRESETS
from tests.support import pairs
from tests.support.hub_cache import write_hub_cache
from tests.support.networks import ResNet, calibrate_batch_norm
from tests.support.preset_checkpoints import save_preset_checkpoint
from tests.support.serving import start_server

QUICK_EVAL = (
    "from cgan_eval.utility import measurement; from cgan_eval.labeled import per_class; "
    "measurement._MAX_RUNS, per_class._MS_SSIM_PAIR_COUNT = 1, 10; "
    "from cgan_cli.main import main; main()"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := get_cuda_unavailable_reason()):
        pytest.skip(f"no GPU: {reason}")
    if item.get_closest_marker("gpu_training") and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def set_environment_variables(tmp_path_factory):
    """Remove the caller's API key, and keep the client libraries offline."""
    os.environ["CGAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CGAN_API_KEY", None)
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", AWS_EC2_METADATA_DISABLED="true")
    write_hub_cache(hub_cache := tmp_path_factory.mktemp("hub"))
    os.environ.update(HF_HUB_CACHE=str(hub_cache), HF_HUB_OFFLINE="1")
    huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = str(hub_cache), True


@pytest.fixture(scope="session")
def generator():
    torch.manual_seed(0)
    return calibrate_batch_norm(ResNet(classes=3))


@pytest.fixture(scope="session")
def model(generator, tmp_path_factory):
    """A 16x16 color model. Its class named "0" has the label 2."""
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    export(generator, path, z_dim=8, classes=["cat", "dog", "0"])
    return path


@pytest.fixture(scope="session")
def sampler(model):
    return Sampler(model, threads=2)


def build_once(tmp_path_factory, name, build):
    """Return the shared path `name`. The first test process to request it calls `build(path)`."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models" / name
    with FileLock(path.parent.with_suffix(".lock")):
        if not path.exists():
            build(path)
    return path


@pytest.fixture(scope="session")
def paired(tmp_path_factory):
    """Model files by condition type, each trained briefly on boxes. Each has its checkpoint in the same directory."""
    images, conditions = pairs.make_box_dataset(400)
    step_counts = {"input": 150, "mask": 150, "vector": 400}
    options = {"seed": 0, "threads": 1, "progress": False, "settings": pairs.SMALL_SETTINGS | {"g_lr": 3e-3}}

    def train_and_export(path):
        kind = path.parent.name
        export(
            train(
                (images, conditions[kind]), path.parent, preset=pairs.PRESETS[kind], steps=step_counts[kind], **options
            )
        )

    return {kind: build_once(tmp_path_factory, f"{kind}/ckpt.onnx", train_and_export) for kind in pairs.PRESETS}


@pytest.fixture(params=PRESETS)
def preset_model(request, tmp_path_factory):
    """Each preset's generator, exported for the GPU. Its checkpoint is in the same directory."""

    def save_and_export(path):
        export(save_preset_checkpoint(request.param, path.with_suffix(".pt")), target="cuda")

    return build_once(tmp_path_factory, f"preset-{request.param}/model.onnx", save_and_export)


@pytest.fixture(scope="session")
def server(model, generator, paired, tmp_path_factory):
    """Serves `model`, `demo`, the paired models, and `floats`: `model` with float32 output and unusual names."""
    floats = tmp_path_factory.mktemp("floats") / "epoch=3.onnx"
    export(generator, floats, z_dim=8, classes=["<b>x</b>", "Café, 'a'/b", "../.."], output="float32")
    with start_server(
        model, "demo", f"floats={floats}", *(f"{kind}={path}" for kind, path in paired.items()), "--threads", 2
    ) as server:
        server.floats = floats
        yield server


@pytest.fixture
def serve():
    """Starts servers that stop with the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(start_server(*arguments, **options))


@pytest.fixture
def color_directory(tmp_path):
    """Class directories of 16x16 images: 40 reddish, 40 bluish."""
    random = np.random.default_rng(0)
    for name, color in (("red", (200, 40, 40)), ("blue", (40, 40, 200))):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(40):
            pixels = np.array(color) + random.integers(-30, 30, 3) + random.integers(-8, 8, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / name / f"{index}.png")
    return tmp_path / "data"


@pytest.fixture
def cgan(tmp_path):
    """Runs the installed command in `tmp_path`, and checks its exit status. `quick` shortens eval's training."""

    def run(*arguments, status=0, quick=False):
        program = [sys.executable, "-c", QUICK_EVAL] if quick else [Path(sys.executable).with_name("cgan")]
        command = [*program, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run
