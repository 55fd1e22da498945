"""Runs the training jobs of an experiment in parallel, with one thread each."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from cgan_base.errors import CganError, InputError
from cgan_base.hardware import get_cpu_count
from cgan_train import train

SEEDS = (0, 1, 2)


def make_process_pool():
    return ProcessPoolExecutor(get_cpu_count(), get_context("spawn"))


def try_training(data, run_directory, *, seed, settings, **options):
    """Return the checkpoint's path, or print the error and return None if the run collapses or diverges.

    A failed run is a result of a comparison between methods, so it must not discard the other runs.
    """
    try:
        return train(data, run_directory, seed=seed, settings=settings, threads=1, progress=False, **options)
    except InputError:
        raise
    except CganError as error:
        print(f"seed={seed}, settings={settings}: {error}", file=sys.stderr)
        return None
