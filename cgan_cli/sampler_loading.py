"""Opens a sampler for a command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cgan_serve import Sampler


def open_sampler(model: str | Path, device: str, threads: int | None) -> "Sampler":
    from cgan_serve import Sampler

    sampler = Sampler(model, device, threads)
    if sampler.note:
        print(sampler.note, file=sys.stderr)
    return sampler
