"""Validation of the arguments that several interfaces share."""

import secrets
from numbers import Integral

from cgan_base.errors import InputError


def validate_int(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise `InputError` for a float, a boolean or a value outside [minimum, maximum]."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise InputError(f"{name} must be an integer {bounds}, not {value!r}.")


def resolve_seed(seed: int | None) -> int:
    """Validate `seed`, or if it is None draw one below 2^53, which JavaScript represents exactly.

    The new seed comes from the operating system, so forked processes never share it.
    """
    return secrets.randbits(53) if seed is None else validate_int("seed", seed, 0, 2**64 - 1)


def resolve_shard(shard: object, max_count: int) -> tuple[int, int]:
    """Validate `shard` and return it as (index, count)."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise InputError(f"shard must be (index, count), such as (0, 4), not {shard!r}.")
    count = validate_int("The shard count", shard[1], 1, max_count)
    return validate_int("The shard index", shard[0], 0, count - 1), count
