"""Lets a run finish its step and save before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Yield the list of received signals, and re-raise the first on exit. A second SIGINT acts immediately."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def record_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    stop_signals = [
        signal_number
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
    ]
    previous_handlers = {signal_number: signal.signal(signal_number, record_signal) for signal_number in stop_signals}
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received:
        signal.raise_signal(received[0])
