"""Compare the presets `photo` and `default` on photographs, at equal training time.

    python benchmarks/photos.py WORK_DIRECTORY NAME=DATA... [--threads N] [--seeds SEED...] [--docs]

Runs train side by side on `--threads` cores each, and are then scored on the test images with `cgan eval`. Finished
runs are cached in WORK_DIRECTORY.
"""

import json
import statistics
from dataclasses import asdict
from itertools import product
from pathlib import Path
from unittest.mock import patch

from joblib import Parallel, delayed

from benchmarks.support.commands import make_parser
from benchmarks.support.experiments import SEEDS
from benchmarks.support.markdown import format_table, write_block
from cgan_base.hardware import get_cpu_count
from cgan_eval import evaluate
from cgan_export import export
from cgan_train import train
from cgan_train.storage.checkpoint import Checkpoint

PRESETS = ("photo", "default")
HEADER = ["Data", "Preset", "Steps", "Utility, CNN", "Utility, probe", "FID", "Change, CNN", "Change, probe", "Passes"]
MAX_IMAGES = 1200


def train_run(run_directory, data, preset, seed, options):
    arguments = {"size": options.size, "minutes": options.minutes, "threads": options.threads, "device": "cpu"}
    train(data, run_directory, preset=preset, seed=seed, progress=False, **arguments)


def evaluate_run(run_directory, data, threads):
    path, checkpoint = run_directory / "scores.json", run_directory / "ckpt.pt"
    if not path.exists():
        model = export(checkpoint, threads=threads).path
        with patch("cgan_eval.utility.measurement._MAX_RUNS", 1):  # The table repeats whole runs instead of CNNs.
            scores = evaluate(model, data, images=MAX_IMAGES, threads=threads, progress=False)
        path.write_text(json.dumps(asdict(scores) | {"steps": Checkpoint.load(checkpoint).run["step"]}))
    return json.loads(path.read_text())


def format_cells(results):
    """Return the medians over the seeds, and the number of them that pass the check."""
    columns = [
        ("{:,.0f}", [result["steps"] for result in results]),
        ("{:.2f}", [result["utility"]["ratio"] for result in results]),
        ("{:.2f}", [result["utility"]["pretrained"]["ratio"] for result in results]),
        ("{:,.0f}", [result["scores"]["fid"]["value"] for result in results]),
        ("{:+.1f}", [100 * result["utility"]["change"]["value"] for result in results]),
        ("{:+.1f}", [100 * result["utility"]["pretrained"]["change"]["value"] for result in results]),
    ]
    return [
        *(template.format(statistics.median(values)) for template, values in columns),
        f"{sum(result['passed'] for result in results)} of {len(results)}",
    ]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("work_directory", metavar="WORK_DIRECTORY", type=Path)
    parser.add_argument("data", metavar="NAME=DATA", nargs="+")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--docs", action="store_true", help="write the table into the docs")
    options = parser.parse_args()
    parallel, rows = Parallel(max(get_cpu_count() // options.threads, 1)), []
    for name, data in (item.split("=", 1) for item in options.data):
        runs = {key: options.work_directory / f"{name}-{key[0]}-{key[1]}" for key in product(PRESETS, options.seeds)}
        parallel(delayed(train_run)(run_directory, data, *key, options) for key, run_directory in runs.items())
        scores = parallel(delayed(evaluate_run)(path, data, options.threads) for path in runs.values())
        results = dict(zip(runs, scores, strict=True))
        for preset in PRESETS:
            rows.append([name, f"`{preset}`", *format_cells([results[preset, seed] for seed in options.seeds])])
    print(table := format_table(HEADER, rows))
    if options.docs:
        write_block("docs/benchmarks.md", "photos", table)


if __name__ == "__main__":
    main()
