"""The wheel, installed outside the checkout with only the `cpu` extra."""

import subprocess
import sys
import venv

import pytest

from tests.support.paths import ROOT
from tests.support.serving import start_server


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    venv.create(directory / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", directory, ROOT], check=True)
    (wheel,) = directory.glob("*.whl")
    subprocess.run(
        [*pip, "--python", directory / "venv/bin/python", "install", "--no-compile", f"{wheel}[cpu]"], check=True
    )
    return directory / "venv"


@pytest.fixture
def run(environment, tmp_path):
    def run(program, *arguments):
        command = [environment / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_sampling_works_without_torch_or_onnx(run, tmp_path):
    assert run("python", "-c", "import torch").returncode and run("python", "-c", "import onnx").returncode
    assert run("cgan", "sample").returncode == 0 and (tmp_path / "sheet.png").is_file()
    assert run("cgan", "generate", "demo", "-o", "out", "-n", "25").returncode == 0
    assert len(list(tmp_path.glob("out/*/*.png"))) == 25
    assert run("cgan", "generate", "demo", "-o", "table", "-n", "25", "--format", "parquet").returncode == 0
    assert "pip install 'cgan[ray]'" in run("cgan", "generate", "demo", "-o", "x", "-n", "1", "--ray", "local").stderr


def test_serving_works_without_torch_and_writes_nothing(environment, tmp_path):
    directories = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME")}
    with start_server(program=environment / "bin/cgan", env=directories, cwd=tmp_path) as server:
        assert server.get("/v1/models/demo/sample").content.startswith(b"\x89PNG")
        assert server.get("/page.js").ok
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["train", "data", "-o", "run"], ["export", "ckpt.pt"], ["info", "ckpt.pt"]])
def test_missing_extra_error_gives_the_install_command(run, arguments):
    result = run("cgan", *arguments)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "pip install 'cgan[train]'" in result.stderr


def test_two_installed_runtimes_error_gives_the_uninstall_command(run, tmp_path):
    (record := tmp_path / "onnxruntime_gpu-1.27.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1.27.0\n")
    result = run("python", "-c", "from cgan_cli.main import main; main()", "sample")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "pip uninstall" in result.stderr
