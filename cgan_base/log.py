"""The `cgan` logger, through which the libraries report progress and notes."""

import logging
import sys


class _StandardErrorHandler(logging.Handler):
    """Writes above any progress bar, to the stream that `sys.stderr` is at the time of the call."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


logger = logging.getLogger("cgan")
"""It writes to standard error by default. An application may replace its handler or change its level."""
logger.addHandler(_StandardErrorHandler())
logger.setLevel(logging.INFO)
logger.propagate = False
