"""The duration of a run, and the network width that suits it."""

import math
from dataclasses import dataclass
from numbers import Real

from cgan_base.errors import InputError
from cgan_base.validation import validate_int
from cgan_data.images.transforms import Shape
from cgan_train.config.schema import Config
from cgan_train.networks.generators.conditioning import CONDITIONERS

DEFAULT_MINUTES = 10.0

_WIDTHS = (8, 16, 24, 32, 48, 64)
_SIDES, _MIN_WIDTH_FOR_SIDE = (64, 96, 128, 192, 256), 24
_CODE_GENERATOR_COST_FACTOR, _PRETRAINED_NETWORK_COST = 4, 1500  # The second is per pixel, in units of width^2.
NOMINAL_RATES = {"cpu": 6e8, "cuda": 2e10}
"""The throughput of a small device of each type, in pixels x width^2 per second.

It is a constant, because a measurement would give the same command different networks on different days.
"""


@dataclass(frozen=True)
class Budget:
    """Exactly one of `minutes` and `steps` is set."""

    minutes: float | None
    steps: int | None

    @classmethod
    def from_arguments(cls, minutes: float | None, steps: int | None) -> "Budget":
        if minutes is not None and steps is not None:
            raise InputError("Give minutes or steps, not both.")
        if steps is not None:
            return cls(None, validate_int("steps", steps, 1))
        if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes < math.inf):
            raise InputError(f"minutes must be a number above 0, not {minutes!r}.")
        return cls(float(minutes or DEFAULT_MINUTES), None)

    def exceeds(self, other: "Budget") -> bool:
        """Return whether this budget has the unit of `other` and is larger."""
        return (self.minutes or 0) > (other.minutes or math.inf) or (self.steps or 0) > (other.steps or math.inf)

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run, on which every schedule depends."""
        return min(1.0, seconds / (60 * self.minutes) if self.minutes else step / (self.steps or 1))


def is_width_affordable(width: int, config: Config, shape: Shape, budget: Budget, device_type: str) -> bool:
    """Return whether the budget has enough steps for networks of `width`, at the device's nominal rate."""
    pixel_cost = width**2
    if CONDITIONERS[config.g_conditioning].outputs_code:
        pixel_cost = _CODE_GENERATOR_COST_FACTOR * pixel_cost + _PRETRAINED_NETWORK_COST
    step_cost = config.batch_size * shape[0] * shape[1] * pixel_cost
    step_count = 60 * budget.minutes * NOMINAL_RATES[device_type] / step_cost if budget.minutes else budget.steps or 0
    return step_count >= config.steps_a_channel * width


def choose_max_side(config: Config, budget: Budget, device_type: str) -> int:
    """Return the longest image side for which the budget affords a generator of `_MIN_WIDTH_FOR_SIDE`."""
    affordable_sides = (
        side
        for side in _SIDES
        if budget.steps or is_width_affordable(_MIN_WIDTH_FOR_SIDE, config, (side, side, 3), budget, device_type)
    )
    return max(affordable_sides, default=_SIDES[0])


def resolve_widths(config: Config, shape: Shape, budget: Budget, device_type: str = "cpu") -> Config:
    """Replace a `width` or `d_width` of 0 by the largest width for which the budget has enough steps."""
    affordable_widths = (width for width in _WIDTHS if is_width_affordable(width, config, shape, budget, device_type))
    width = config.width or max(affordable_widths, default=_WIDTHS[0])
    return config.model_copy(update={"width": width, "d_width": config.d_width or 2 * width})
