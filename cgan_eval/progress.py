"""Reports the stages of an evaluation on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

from cgan_base.log import logger

_LOG_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class Progress:
    is_enabled: bool

    def log(self, description: str) -> None:
        if self.is_enabled:
            logger.info(description)

    @contextmanager
    def track(self, description: str, total: int) -> Iterator[Callable[..., object]]:
        """Log `description`, and yield the function that advances a bar. Without a terminal, the bar writes lines."""
        self.log(description)
        is_terminal = sys.stderr.isatty()
        interval = 0.5 if is_terminal else _LOG_INTERVAL_SECONDS
        with tqdm(
            total=total,
            disable=not self.is_enabled,
            leave=not is_terminal,  # Erasing the bar would leave a run of spaces in a log.
            delay=interval,
            mininterval=interval,
            maxinterval=2 * _LOG_INTERVAL_SECONDS,
            miniters=0,
            bar_format="  {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left" + ("" if is_terminal else "\n"),
        ) as bar:
            yield bar.update
