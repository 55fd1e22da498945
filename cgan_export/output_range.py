"""Determines whether a generator's black is -1 or 0, from a sample of its output."""

import numpy as np

from cgan_base.errors import InputError

BLACK_LEVELS = {"tanh": -1.0, "sigmoid": 0.0}
"""The output value for black, by `--range`. White is 1."""

# Bounds on the sum of the negative values' magnitudes, as a fraction of the sum of the positive values.
_MAX_LOW_CONTRAST_RATIO, _MAX_SUSPECTED_RATIO, _MAX_ACCEPTED_RATIO = 0.1, 0.2, 0.75
_HINT = "Specify whether black is 0 or -1: --range sigmoid or --range tanh (`range=` in Python)."


def resolve_black_level(images: np.ndarray, value_range: str | None) -> float:
    """Return the value of black. Raise InputError if `images` contradict `value_range` or are ambiguous without it."""
    minimum, maximum = float(images.min()), float(images.max())
    if value_range == "sigmoid" and not _only_undershoots(images, _MAX_ACCEPTED_RATIO):
        raise InputError(
            f"The generator's output ranges from {minimum:.3g} to {maximum:.3g}, far outside [0, 1]. "
            "If black is -1, use --range tanh."
        )
    if value_range is None and minimum >= 0:
        raise InputError(f"The generator's output is never negative. {_HINT}")
    # Output that never approaches white has low contrast, which makes small negative values weaker evidence.
    max_ratio = _MAX_SUSPECTED_RATIO if maximum > 0.9 else _MAX_LOW_CONTRAST_RATIO
    if value_range is None and maximum > 0.5 and _only_undershoots(images, max_ratio):
        raise InputError(
            f"The generator's output ranges from {minimum:.3g} to {maximum:.3g}, but its negative values are mostly "
            f"small, like those of a tanh that was trained on images in [0, 1]. {_HINT}"
        )
    return BLACK_LEVELS[value_range or "tanh"]


def _only_undershoots(images: np.ndarray, max_ratio: float) -> bool:
    """Return whether the negative values are mostly nearer to 0 than to -1, and small in total.

    Their total magnitude may be at most `max_ratio` times that of the positive values.
    A tanh that was trained on images in [0, 1] undershoots around black pixels. Its minimum is no evidence, since
    single pixels reach -0.9.
    """
    negatives = images[images < 0]
    return not negatives.size or bool(
        np.median(negatives) > -0.5 and -negatives.sum() <= max_ratio * images[images > 0].sum()
    )
