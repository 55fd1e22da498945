"""Measures `Sampler.sample` end to end: noise, model and copies together."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cgan_serve.sampler import Sampler

_MIN_CALL_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class Timing:
    batch_size: int
    calls: int
    images_per_second: float
    p50_ms: float
    p95_ms: float
    p99_ms: float


def bind_dummy_conditions(sampler: Sampler, count: int) -> Callable[..., np.ndarray]:
    """Return `sampler.sample` with `count` mixed labels or dummy inputs bound to it."""
    conditions = sampler.metadata.input_condition.make_dummy_inputs(count)
    if sampler.metadata.condition:
        return partial(sampler.sample, inputs=conditions)
    return partial(sampler.sample, conditions)


def time_sampler(sampler: Sampler, batch_size: int, seconds: float) -> Timing:
    """After one warm-up call, call `sample` for `seconds`, and at least three times."""
    sample = bind_dummy_conditions(sampler, batch_size)
    sample(seed=0)
    timestamps = [time.perf_counter()]
    while len(timestamps) <= _MIN_CALL_COUNT or timestamps[-1] - timestamps[0] < seconds:
        sample(seed=0, start=len(timestamps) * batch_size)
        timestamps.append(time.perf_counter())
    latencies = np.diff(timestamps)
    p50, p95, p99 = (1000 * np.percentile(latencies, [50, 95, 99])).tolist()
    return Timing(
        batch_size=batch_size,
        calls=len(latencies),
        images_per_second=batch_size / float(latencies.mean()),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
    )
