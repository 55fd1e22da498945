"""Generates labeled images from an exported model file. Needs neither torch nor onnx."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cgan_base.errors import CganError, InputError
from cgan_serve.sampler import Sampler

if TYPE_CHECKING:
    from cgan_serve.generation import Manifest, generate
else:

    def __getattr__(name: str) -> Any:
        """Import `generation` on first use. It loads every dataset reader and writer, which sampling does not need."""
        if name in ("Manifest", "generate"):
            return getattr(import_module("cgan_serve.generation"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["CganError", "InputError", "Manifest", "Sampler", "generate"]
