"""Holds Ctrl-C and SIGTERM back until the current step is saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Calls `stop` at the first signal, and acts on it when the `with` block ends. A second one acts at once."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if received:
            raise _exit_for(number)
        received.append(number)
        stop()
        # Not `print`: the signal may have interrupted one.
        os.write(2, b"\nStopping after this step, with a checkpoint. Press Ctrl-C again to stop without one.\n")

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise _exit_for(received[0])


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
