"""Train the presets pix2pix, spade and vector on the datasets of paired_data.py, using the `cgan` command.

Prints the held-out scores of each preset and of the pix2pix ablation, and writes image grids of held-out pairs.
"""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.support.commands import CGAN_EXECUTABLE, make_parser
from benchmarks.support.markdown import print_header, print_row
from cgan_data.images.grid import prepend_condition_column, write_grid
from cgan_data.loading.dataset import load_dataset
from cgan_serve import Sampler

TASK_AND_STEPS_BY_PRESET = {"pix2pix": ("edges", 6000), "spade": ("scenes", 2500), "vector": ("traits", 4000)}
ABLATION_STEPS = 2000
ABLATION_SETTINGS = {
    "conditional + L1": [],
    "unconditional + L1": ["conditioning=none"],
    "conditional": ["l1=0"],
    "unconditional": ["conditioning=none", "l1=0"],
}
GRID_PAIR_COUNT = 8


def run_cgan(*arguments):
    command = [CGAN_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_and_evaluate(name, preset, data, steps, settings, work_directory):
    """Print the run's scores and return its sampler, or None if training fails. A finished run is not repeated."""
    run_directory = work_directory / name.replace(" ", "")
    checkpoint_path, model_path = run_directory / "ckpt.pt", run_directory / "ckpt.onnx"
    overrides = [f"--set={setting}" for setting in ("width=16", *settings)]
    try:
        run_cgan("train", data, "-o", run_directory, "--preset", preset, "--steps", steps, "--seed", 0, *overrides)
    except subprocess.CalledProcessError as error:
        if error.returncode != 1:  # A run that collapses or diverges exits with status 1.
            raise
        print_row(name, f"{steps:,}", *[""] * 5, "training failed")
        return None
    run_cgan("export", checkpoint_path)
    scores = json.loads(run_cgan("eval", model_path, data, "--images", 6000, "--json"))
    seconds = json.loads(run_cgan("info", checkpoint_path, "--json"))["seconds"]
    cells = [f"{steps:,}, {seconds:.0f} s", f"{scores['utility']['ratio']:.2f}"]
    for key, format_spec in (("agreement", ".3f"), ("detail", ".1f"), ("variety", ".1f")):
        cells.append(f"{scores[key]['synthetic']:{format_spec}} ({scores[key]['real']:{format_spec}})")
    print_row(name, *cells, f"{scores['to_target']['l1']:.1f}", ", ".join(scores["problems"]) or "none")
    return Sampler(model_path)


def write_comparison_grid(path, data, samplers, names):
    """Write a column per held-out pair: its input image or mask if any, its real image, and one image per sampler."""
    condition = samplers[0].metadata.condition
    test_set = load_dataset(data, condition=condition, held_out=True)
    inputs = test_set.conditions[:GRID_PAIR_COUNT]
    synthetic_images = [sampler.sample(inputs=inputs, seed=seed) for seed, sampler in enumerate(samplers)]
    grid = prepend_condition_column(
        condition, inputs, np.stack([test_set.images[:GRID_PAIR_COUNT], *synthetic_images], axis=1)
    ).swapaxes(0, 1)
    write_grid(path, grid, [condition.name, "real", *names][-len(grid) :])


def main():
    parser = make_parser(__doc__)
    parser.add_argument("tasks", type=Path, help="the output directory of paired_data.py")
    parser.add_argument("work_directory", type=Path, help="the directory for the training runs")
    parser.add_argument("--grids", type=Path, help="the directory for the image grids; by default work_directory")
    options = parser.parse_args()
    grid_directory = options.grids or options.work_directory
    print_header("Run", "Steps", "Utility", "Agreement", "Detail", "Variety", "L1", "Problems")
    for preset, (task, steps) in TASK_AND_STEPS_BY_PRESET.items():
        if sampler := train_and_evaluate(preset, preset, options.tasks / task, steps, [], options.work_directory):
            write_comparison_grid(
                grid_directory / f"{preset}.png", options.tasks / task, [sampler] * 3, ["generated"] * 3
            )
    edges, samplers = options.tasks / "edges", {}
    for name, settings in ABLATION_SETTINGS.items():
        if sampler := train_and_evaluate(name, "pix2pix", edges, ABLATION_STEPS, settings, options.work_directory):
            samplers[name] = sampler
    write_comparison_grid(grid_directory / "ablation.png", edges, list(samplers.values()), list(samplers))


if __name__ == "__main__":
    main()
