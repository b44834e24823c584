"""Defers termination signals, so that the trainer can save between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# SIGHUP comes from a closed terminal. Job schedulers send the last three before a time limit.
STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if hasattr(signal, name)
]


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list to which each received signal is appended. A second Ctrl-C raises at once."""
    received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in STOP_SIGNALS
        if threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP, which must then not stop the run.
        and (signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN)
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
