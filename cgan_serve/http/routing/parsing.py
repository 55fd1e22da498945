"""Parses JSON bodies, and turns validation errors into one-line messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from cgan_base.errors import InputError
from cgan_base.server_limits import Limits


def parse_json_object(body: bytes | bytearray, limits: Limits) -> dict[str, Any]:
    # Millions of empty arrays would take seconds to build, and thirty times the body's memory.
    if body.count(b"[") + body.count(b"{") > (max_count := 4 * limits.images + 1000):
        raise InputError(f"The body has more than {max_count:,} arrays and objects. Send flat data, or fewer images.")
    try:
        # Some Windows tools write a byte order mark.
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InputError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(fields, dict):
        raise InputError("The body must be a JSON object.")
    return fields


@contextmanager
def translate_validation_errors(*path_prefix: str) -> Iterator[None]:
    """Raise pydantic's first error as an `InputError` that names the field's path, after `path_prefix`."""
    try:
        yield
    except ValidationError as error:
        details = error.errors(include_url=False)[0]
        path = ".".join(map(str, (*path_prefix, *details["loc"])))
        actual = f", not {details['input']!r:.60}" if isinstance(details["input"], str | int | float) else ""
        raise InputError(f"{path}: {details['msg']}{actual}.") from None
