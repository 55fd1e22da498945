"""Generates datasets: `run` builds a `GenerationSpec`, `parts` fills it from `sources`, `output` stores it."""

from cgan_serve.generation.manifest import Manifest
from cgan_serve.generation.run import GenerationResult, generate

__all__ = ["GenerationResult", "Manifest", "generate"]
