"""Rejects a budget in minutes that allows too few steps to train, before the run starts."""

import math
import time

from cgan_base.errors import InputError
from cgan_data.images.transforms import describe_shape
from cgan_data.loading.dataset import Dataset
from cgan_train.config.budget import is_width_affordable
from cgan_train.config.run_spec import RunSpec
from cgan_train.engine.batches import RealBatches
from cgan_train.engine.distributed import DistributedContext
from cgan_train.engine.malloc import disable_malloc_trim
from cgan_train.engine.step import Gan

MIN_STEP_COUNT, _RECOMMENDED_STEP_COUNT = 200, 1000

_MAX_TRIAL_STEPS = 3
_MAX_NOMINAL_SIDE = 32  # Above this size the nominal rate overestimates the step count severalfold.
_SUGGESTED_SIDES = (128, 64, 32, 16)


def validate_budget(spec: RunSpec, dataset: Dataset, context: DistributedContext) -> None:
    """Raise InputError if the budget allows fewer than `MIN_STEP_COUNT` steps. This consumes torch's random state."""
    minutes, side = spec.budget.minutes, max(dataset.shape[:2])
    if minutes is None or (
        side <= _MAX_NOMINAL_SIDE
        and is_width_affordable(spec.config.width, spec.config, dataset.shape, spec.budget, context.device.type)
    ):
        return
    max_step_seconds = 60 * minutes / MIN_STEP_COUNT
    (step_seconds,) = context.all_reduce_max(measure_step_seconds(spec, dataset, context, max_step_seconds))
    if step_seconds <= max_step_seconds:
        return
    step_count = 60 * minutes / step_seconds
    remedy = f"--minutes {math.ceil(_RECOMMENDED_STEP_COUNT * step_seconds / 60)}"
    # Step time is about proportional to the pixel count. Fine-tuning cannot change the size.
    sizes = [size for size in _SUGGESTED_SIDES if step_count * (side / size) ** 2 >= _RECOMMENDED_STEP_COUNT]
    if sizes and spec.source_hash is None:
        remedy = f"--size {sizes[0]} or {remedy}"
    raise InputError(
        f"--minutes {minutes:g} allows only about {math.ceil(step_count):,} steps on {describe_shape(dataset.shape)} "
        f"images ({step_seconds:.2g} s per step on {context.device}), and training needs at least {MIN_STEP_COUNT}. "
        f"Use {remedy} for about {_RECOMMENDED_STEP_COUNT:,} steps, or --steps N for a short trial run."
    )


def measure_step_seconds(
    spec: RunSpec, dataset: Dataset, context: DistributedContext, sufficient_seconds: float
) -> float:
    """Return the shortest time of a few steps on temporary networks. Stop at one within `sufficient_seconds`."""
    # Compiling would take a minute. Capturing a CUDA graph is fast and gives most of the real run's speed.
    compile_mode = "off" if spec.config.compile in ("off", "default") or context.world_size > 1 else "graph"
    gan = Gan(
        spec.config.model_copy(update={"compile": compile_mode}), spec.architecture, DistributedContext(context.device)
    )
    batches = RealBatches(dataset, spec.config.batch_size, spec.config.balance, context.device)
    step_seconds = math.inf
    with disable_malloc_trim():
        for _ in range(gan.warm_up_step_count + _MAX_TRIAL_STEPS):
            start_time = time.perf_counter()
            gan.step(batches, 0)
            step_seconds = min(step_seconds, time.perf_counter() - start_time)
            if step_seconds <= sufficient_seconds:
                break
    return step_seconds
