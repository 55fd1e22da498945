"""Time the loading of class directories, with a cold and a warm cache, at their size and at ten times that size.

Also measures the fraction of a training step that is spent fetching a batch.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.support.commands import CGAN_EXECUTABLE, make_parser
from cgan_data.loading.dataset import load_dataset
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine.batches import RealBatches
from cgan_train.engine.step import Gan


def measure_info_command(data):
    """Return, as text, the time of `cgan info` and the peak anonymous memory of it and its worker processes."""
    start_time, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen([CGAN_EXECUTABLE, "info", data], stdout=subprocess.DEVNULL) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                usages = [member.memory_info() for member in (parent, *parent.children())]
            except psutil.NoSuchProcess:
                continue
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
            time.sleep(0.05)
    if process.returncode:
        sys.exit("cgan info failed")
    return f"{time.perf_counter() - start_time:.1f} s, {peak_bytes / 1e6:.0f} MB"


def print_loading_times(title, data):
    print(f"{title}: cold cache {measure_info_command(data)}; warm cache {measure_info_command(data)}", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/CLASS/*, on the file system of TMPDIR")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CGAN_CACHE"] = f"{directory}/cache"
        print_loading_times("Original size", data)
        dataset = load_dataset(data)
        config = resolve_config(read_preset("default", {"width": 8, "d_width": 16}), dataset.shape)
        gan = Gan(config, config.build_architecture(dataset.shape, len(dataset.classes)))
        batches = RealBatches(dataset, config.batch_size, 0, torch.device("cpu"))
        fetch_seconds = total_seconds = 0.0
        for _ in range(200):
            start_time = time.perf_counter()
            batch = next(batches)
            fetch_seconds += time.perf_counter() - start_time
            gan.step(iter([batch]), 0)
            total_seconds += time.perf_counter() - start_time
        print(f"Fetching a batch is {fetch_seconds / total_seconds:.1%} of a step of the smallest default networks")

        for source in (data / "train").iterdir():
            (target := Path(directory, "large/train", source.name)).mkdir(parents=True)
            for file in source.iterdir():
                for copy_index in range(10):
                    os.link(file, f"{target}/{copy_index}-{file.name}")
        print_loading_times("Ten times the files", Path(directory, "large"))


if __name__ == "__main__":
    main()
