"""The request sizes and the timer that the GPU benchmarks share."""

import time

import numpy as np

REQUEST_SIZES = {"sngan-32": 2**15, "narrow-32": 2**17, "sngan-128": 2**12, "bundled-28": 2**19}
"""The number of images per timed call for each generator, chosen to take a few tenths of a second."""


def measure_seconds(call, duration):
    """Return the median time of `call`, over at least three calls and `duration` seconds, after one warm-up call."""
    call()
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < duration:
        call()
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))
