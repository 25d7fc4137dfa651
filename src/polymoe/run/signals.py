"""Holds Ctrl-C, SIGTERM and SIGHUP back until the current step is saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deferred_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Calls `stop` at the first signal, and acts on it when the `with` block ends. A second one acts at once."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if received:
            if number in (signal.SIGINT, signal.SIGTERM):  # a closing terminal sends SIGHUP more than once
                raise _exit_for(number)
            return
        received.append(number)
        stop()
        # Not `print`, which the signal may have interrupted. The reader may be gone, too.
        with suppress(OSError):
            os.write(2, b"\nStopping after this step, with a checkpoint. Press Ctrl-C again to stop without one.\n")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise _exit_for(received[0])


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
