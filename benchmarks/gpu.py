"""Run the GPU tests and then every GPU benchmark, in order of importance.

Each stage has a timeout of nine minutes. It streams its output to OUT/STAGE.partial.md, which is renamed to
OUT/STAGE.md on success. Without STAGE arguments, stages that have succeeded are skipped, so the same command resumes
after an interruption. A training stage that times out saves its run, and the next invocation resumes it.

sampling-tests   the tests of sampling in Python, HTTP, C++ and Ray
speed            cgan against its peers, to uint8 images in host memory
interfaces       generate, serve, and the default export on both devices
training-tests   the tests of training
steps            training steps per second, by precision and compile mode
train-NAME       eight minutes of training, for each --data directory NAME
evaluate-NAME    that run's export, image grid and scores
"""

import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.support.commands import make_parser
from cgan_serve.runtime.session import get_cuda_unavailable_reason
from tests.support.paths import ROOT

SUITE_DIRECTORY = ROOT / "benchmarks/gpu_suite"
STAGE_TIMEOUT_SECONDS = 9 * 60


def list_stages(options):
    """Return each stage's Python command lines, by name."""

    def select_tests(marker):
        workers = ["-n", max(os.cpu_count() // 2, 1), "--dist", "loadgroup"]
        directories = [ROOT / "tests" / name for name in ("cpp", "serve", "train")]
        return [["-m", "pytest", "-q", "--tb=short", *workers, "-m", marker, *directories]]

    stages = {
        "sampling-tests": select_tests("gpu"),
        "speed": [[SUITE_DIRECTORY / "speed.py"]],
        "interfaces": [[SUITE_DIRECTORY / "interfaces.py"]],
        "training-tests": select_tests("gpu_training"),
        "steps": [[SUITE_DIRECTORY / "training_steps.py"]],
    }
    cgan = ["-m", "cgan_cli"]
    for data in options.data:
        run_directory = options.out / f"run-{data.name}"
        settings = ["--preset", options.preset, "--minutes", 8, "--seed", 0, "--device", "cuda"]
        stages[f"train-{data.name}"] = [[*cgan, "train", data, "-o", run_directory, *settings]]
        stages[f"evaluate-{data.name}"] = [
            [*cgan, "export", run_directory / "ckpt.pt", "--target", "cuda"],
            [*cgan, "sample", run_directory / "ckpt.onnx", "--seed", 0, "-o", options.out / f"{data.name}.png"],
            [*cgan, "eval", run_directory / "ckpt.onnx", data],
        ]
    return stages


def run_stage(commands, path, header):
    """Append the commands' output to `path` and print it. Return whether they all succeeded in time."""
    deadline = time.monotonic() + STAGE_TIMEOUT_SECONDS
    with path.open("w", buffering=1) as file:
        print(header, file=file)
        for command in commands:
            timeout = ["timeout", f"{max(deadline - time.monotonic(), 1):.0f}"]
            arguments = [*timeout, sys.executable, "-u", *map(str, command)]
            with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    file.write(line)
            if process.returncode:
                return False
    return True


def main():
    parser = make_parser(__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="the datasets to train on")
    parser.add_argument("--preset", default="default", help="the preset to train")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the output directory")
    options = parser.parse_args()
    stages = list_stages(options)
    if set(options.stages) - stages.keys():
        parser.error(f"STAGE must be one of {', '.join(stages)}")
    if reason := get_cuda_unavailable_reason():
        sys.exit(f"No GPU: {reason}")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    versions = [f"{name} {version(name)}" for name in ("torch", "triton", "onnxruntime-gpu")]
    header = "; ".join([subprocess.check_output(query, text=True).strip(), *versions]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    failed_names = []
    for name in options.stages or [name for name in stages if not (options.out / f"{name}.md").exists()]:
        print(f"\n## {name}\n\n{header}", flush=True)
        partial_path = options.out / f"{name}.partial.md"
        if run_stage(stages[name], partial_path, header):
            partial_path.replace(options.out / f"{name}.md")
        else:
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
