"""Measure training steps per second on a GPU, by precision and compile mode: the default preset, 32 px, width 64."""

import itertools
import time
from functools import partial

import torch

from benchmarks.gpu_suite.timing import measure_seconds
from benchmarks.support.commands import make_parser
from benchmarks.support.markdown import print_header, print_row
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine.distributed import DistributedContext
from cgan_train.engine.step import Gan

SHAPE, DEVICE = (32, 32, 3), torch.device("cuda")

if __name__ == "__main__":
    make_parser(__doc__).parse_args()
    torch.backends.cudnn.benchmark = True
    batches = itertools.repeat(
        (torch.rand(64, *SHAPE, device=DEVICE).permute(0, 3, 1, 2), torch.arange(64, device=DEVICE) % 10)
    )
    print_header("Precision", "compile", "Steps per second", "Warm-up, s")
    for precision, mode in [("fp32", "off"), ("bf16", "off"), ("bf16", "graph"), ("bf16", "reduce-overhead")]:
        settings = {"precision": precision, "compile": mode, "width": 64, "d_width": 128}
        config = resolve_config(read_preset("default", settings), SHAPE)
        gan, start_time = (
            Gan(config, config.build_architecture(SHAPE, 10), DistributedContext(DEVICE)),
            time.perf_counter(),
        )
        for _ in range(gan.warm_up_step_count):
            gan.step(batches, 0)
        warm_up_seconds = time.perf_counter() - start_time
        rate = 1 / measure_seconds(partial(gan.step, batches, 0), 1)
        print_row(precision, mode, f"{rate:,.1f}", f"{warm_up_seconds:.0f}")
