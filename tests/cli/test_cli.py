"""The commands. `cgan` runs the installed program, and `run_main` calls its entry point in this process."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import typer.main
from PIL import Image

from cgan_cli.main import app, main
from tests.support.networks import get_max_pixel_difference
from tests.support.serving import wait_until


@pytest.fixture
def run_main(tmp_path, monkeypatch, capfd):
    """Like the `cgan` fixture, without the cost of starting Python and importing the libraries."""
    monkeypatch.chdir(tmp_path)
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["cgan", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = subprocess.CompletedProcess(sys.argv, exit_info.value.code, *capfd.readouterr())
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    yield run_command
    signal.signal(signal.SIGTERM, sigterm_handler)


def read_grid_cells(path, row_count, column_count):
    """Return the 16 px images of an image grid, which shows them at 4x scale and 2 px apart."""
    pixels = np.asarray(Image.open(path))
    grid = pixels[2:, -66 * column_count :].reshape(row_count, 66, column_count, 66, 3)
    return grid[:, :64:4, :, :64:4].transpose(0, 2, 1, 3, 4)


def test_train_export_generate_gives_each_class_its_own_images(cgan, run_main, color_directory, tmp_path):
    train_result = cgan(
        "train", color_directory, "-o", "run", "--steps", 300, "--seed", 0, "--threads", 1, "--set=batch_size=32"
    )
    assert train_result.stdout == "run/ckpt.pt\n" and re.search(r"100%.* left", train_result.stderr)
    assert (tmp_path / "run/previews/step-0000300.png").is_file()
    export_output = run_main("export", "run/ckpt.pt").stdout
    assert re.search(
        r"scale and shift per class: 3\n.*Error against PyTorch.*images per second", export_output, re.DOTALL
    )
    run_main("generate", "run/ckpt.onnx", "-o", "out", "--per-class", 20)
    for name, color in (("red", (200, 40, 40)), ("blue", (40, 40, 200))):
        means = np.array([np.mean(Image.open(path), axis=(0, 1)) for path in (tmp_path / "out" / name).iterdir()])
        assert means.argmax(axis=1).tolist() == [np.argmax(color)] * 20
        assert np.abs(means - color).mean() < 40
    descriptions = [
        json.loads(run_main("info", path, "--json").stdout)
        for path in (color_directory, "run/ckpt.pt", "run/ckpt.onnx")
    ]
    assert [entry["kind"] for entry in descriptions] == ["data", "checkpoint", "model"]
    assert all(
        entry["classes"] == ["blue", "red"] and entry["fingerprint"] == descriptions[0]["fingerprint"]
        for entry in descriptions
    )


def test_image_grid_shows_requested_rows(run_main, model, sampler, tmp_path):
    output = run_main("sample", model, "--class", "0", "--label", 0, "-n", 4).stdout
    seed = int(re.search(r"seed (\d+)", output)[1])
    expected = sampler.sample([0, 1, 2] * 4, seed=seed)
    assert (
        get_max_pixel_difference(
            read_grid_cells(tmp_path / "sheet.png", 2, 4), np.stack([expected[2::3], expected[0::3]])
        )
        <= 1
    )
    run_main("sample", model, "--same-noise", "-n", 1, "--seed", 1)
    expected = np.stack([sampler.sample(label, seed=1) for label in range(3)])
    assert get_max_pixel_difference(read_grid_cells(tmp_path / "sheet.png", 3, 1), expected) <= 1


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--balance=data.npz", "2 images of 1 class ('dog'), seed"),
        ("--counts=cat=2,dog=0,0=1", "3 images of 2 classes ('cat', '0'), seed"),
        ("--per-class=2", "6 images of 3 classes, seed"),
    ],
)
def test_generate_reports_only_classes_that_have_images(run_main, model, option, expected):
    np.savez("data.npz", images=np.zeros((7, 16, 16, 3), np.uint8), labels=["cat", "0"] * 3 + ["dog"])
    assert expected in run_main("generate", model, "-o", "out", option).stdout


def test_sample_imports_nothing_that_only_other_commands_need(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "cgan_cli", "sample", "-n", "1"]
    import_log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "cgan_serve.sampler" in modules
    assert not modules & {"cgan_data.loading", "huggingface_hub", "joblib", "pyarrow", "torch", "tqdm", "uvicorn"}


def test_every_command_and_parameter_has_help():
    for command in typer.main.get_command(app).commands.values():
        assert command.help and all(parameter.help for parameter in command.params), command.name


def test_info_and_bench_describe_a_model(run_main, model):
    assert re.search(r"16x16 color.*\n +1 +dog\n", run_main("info", model).stdout, re.DOTALL)
    assert re.search(r"p99 ms.*\n +1 .*\n +8 ", run_main("bench", model, "--seconds", 0).stdout)
    (timing,) = json.loads(run_main("bench", model, "--batch-size", 5, "--seconds", 0, "--json").stdout)["timings"]
    assert timing["batch_size"] == 5 and 0 < timing["p50_ms"] <= timing["p95_ms"] <= timing["p99_ms"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "--class", "bag"], "Did you mean 'Bag'"),
        (["sample", "--class", "3"], "Unknown class '3'"),
        (["sample", "--label", "-1"], "from 0 to 9"),
        (["sample", "--label", "10"], "from 0 to 9"),
        (["sample", "-n", "1000000000000"], "too large"),
        (["sample", "-o", "ckpt.pt"], "must end in .png"),
        (["sample", "--threads", "0"], "threads must be"),
        (["sample", "--device", "tpu"], "Unknown device"),
        (["sample", __file__], "not a cgan model"),
        (["sample", "-o", f"{__file__}/sheet.png"], "test_cli.py"),
        (["generate", "-o", "out", "-n", "5"], "Missing argument"),
        (["generate", "", "-o", "out", "-n", "5"], "must be a path"),
        (["generate", "demo", "-o", "", "-n", "5"], "is empty"),
        (["generate", "demo", "-o", "out"], "exactly one of n"),
        (["generate", "demo", "-o", "out", "-n", "5", "--shard", "1"], "I/N"),
        (["generate", "demo", "-o", "out", "--counts", "Bag=1", "--counts", "Bag=2"], "two entries"),
        (["info", "nothing"], "No such file"),
        (["train", "nothing", "-o", "run"], "does not exist"),
        (["train", ".", "-o", "run", "--set", "width"], "KEY=VALUE"),
        (["export", __file__], "not a checkpoint"),
    ],
)
def test_invalid_input_exits_2_with_its_cause_and_writes_nothing(run_main, tmp_path, arguments, message):
    result = run_main(*arguments, status=2)
    assert message in result.stderr and not result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_generate_leaves_no_temporary_file_and_no_manifest(model, tmp_path, stop_signal):
    # A shell's background job starts with Ctrl-C ignored.
    code = "import signal; signal.signal(2, signal.default_int_handler); from cgan_cli.main import main; main()"
    command = [sys.executable, "-c", code, "generate", model, "-o", tmp_path / "out", "-n", "1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(tmp_path.rglob("*.png")) or process.poll() is not None)
        process.send_signal(stop_signal)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 1 and not [*tmp_path.glob("out/*draft*"), *tmp_path.glob("out/manifest.json")]


def test_a_class_name_prints_in_an_ascii_locale(cgan, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    np.savez(tmp_path / "d.npz", images=np.zeros((1, 8, 8), np.uint8), labels=["Café"])
    assert r"Caf\xe9" in cgan("info", "d.npz").stdout
