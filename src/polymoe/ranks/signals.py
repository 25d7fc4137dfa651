"""Holds Ctrl-C, SIGTERM and SIGHUP back until the work in hand is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals(stop: Callable[[], None], relayed: bool = False) -> Iterator[list[int]]:
    """Calls `stop` at the first signal, and acts on it when the `with` block ends. A second one acts at once.

    With `relayed`, a launcher may pass on a signal that this process has had too, so only a second Ctrl-C counts.
    """
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            stop()
        elif relayed:
            if received.count(signal.SIGINT) > 1:
                raise KeyboardInterrupt
        elif number in (signal.SIGINT, signal.SIGTERM):  # a closing terminal sends SIGHUP more than once
            raise exit_for(number)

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
        raise exit_for(received[0])


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
