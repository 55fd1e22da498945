"""Samplers in forked and spawned processes."""

import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from cgan_serve import Sampler
from tests.support.networks import get_max_pixel_difference


class SyntheticDataset(IterableDataset):
    def __init__(self, sampler, mode):
        self.sampler, self.mode = sampler, mode
        if mode == "prestarted":
            self.batches = sampler.batches(3, seed=7)
            next(self.batches)

    def __iter__(self):
        if self.mode == "sample":
            return ((self.sampler.sample([0]), 0) for _ in range(99))
        if self.mode == "prestarted":
            return self.batches
        return self.sampler.batches(3, seed=7 if self.mode == "seeded" else None)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize(
    ("method", "mode"),
    [("fork", "seeded"), ("fork", "unseeded"), ("fork", "sample"), ("fork", "prestarted"), ("spawn", "seeded")],
)
def test_data_loader_workers_yield_distinct_images(model, method, mode):
    sampler = Sampler(model, threads=2)
    sampler.sample([0])
    expected = sampler.sample([0, 1, 2] * 8, seed=7)
    loader = DataLoader(
        SyntheticDataset(sampler, mode), None, num_workers=2, multiprocessing_context=method, timeout=120
    )
    images = np.concatenate([batch for batch, _ in islice(loader, 8)])
    assert min(get_max_pixel_difference(images[i], images[j]) for i in range(len(images)) for j in range(i)) > 1
    if mode == "seeded":
        assert get_max_pixel_difference(images, expected) <= 1


FORK_SCRIPT = """
import gc, os, sys
from cgan_serve import Sampler
from cgan_serve.runtime import cpu_executor

cpu_executor._MIN_INTRA_OP_WEIGHT_BYTES = 0  # Only multi-threaded sessions can hang after a fork.
used, deleted, kept = samplers = [Sampler(sys.argv[1], threads=2) for _ in range(3)]
for sampler in samplers:
    single_image, batch = sampler.sample([1], seed=1), sampler.sample([1] * 50, seed=1)
batches = kept.batches(4)
next(batches)
if os.fork() == 0:
    del deleted, samplers, sampler, batches
    gc.collect()
    assert (used.sample([1], seed=1) == single_image).all() and (used.sample([1] * 50, seed=1) == batch).all()
    sys.exit(0)
assert os.wait()[1] == 0
assert (used.sample([1] * 50, seed=1) == batch).all()
"""


def test_forked_child_can_use_delete_or_keep_sampler_and_exit_normally(model):
    result = subprocess.run([sys.executable, "-c", FORK_SCRIPT, model], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
