"""95% confidence intervals of a classifier's recalls, or of their differences from those of a baseline."""

import numpy as np

_RESAMPLE_COUNT = 1000
_QUANTILES = 0.025, 0.975


def estimate_mean(
    is_correct: np.ndarray, weights: np.ndarray, seed: int, baseline: np.ndarray | None = None
) -> tuple[float, float, float]:
    """Return the weighted mean of `is_correct` [runs, images], or of its difference from `baseline`, and its interval.

    The bootstrap resamples the test images, the same ones for both classifiers. It cannot detect that one training
    run is better than another throughout, so the standard error between the runs is added as Student's t noise.
    """
    rng, weights = np.random.default_rng(seed), weights / weights.sum()
    operands = [is_correct] if baseline is None else [is_correct, baseline]
    values = is_correct.mean(axis=0) - (0 if baseline is None else baseline.mean(axis=0))
    indices = rng.integers(len(values), size=(_RESAMPLE_COUNT, len(values)), dtype=np.int32)
    means = (values * weights)[indices].sum(axis=1) / weights[indices].sum(axis=1)
    if (run_count := len(is_correct)) > 1:
        standard_error = np.sqrt(sum((runs @ weights).var(ddof=1) for runs in operands) / run_count)
        means += standard_error * rng.standard_t(len(operands) * (run_count - 1), _RESAMPLE_COUNT)
    low, high = np.quantile(means, _QUANTILES).clip(0 if baseline is None else -1, 1)
    return float(np.average(values, weights=weights)), float(low), float(high)
