"""Child processes that get this one's signals, and never outlive it."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from polymoe.parallel.signals import deferred_signals


@contextmanager
def children(
    functions: Iterable[Callable[[], None]], start_method: str
) -> Iterator[tuple[list[BaseProcess], list[int]]]:
    """Starts a process for each function, and kills those that are left when the block ends.

    Also yields the signals that have come so far. The children get the first as SIGTERM, and this process acts on it
    after the block.
    """
    context: Any = multiprocessing.get_context(start_method)
    processes: list[BaseProcess] = []

    def relay() -> None:
        for process in processes:
            process.terminate()

    with deferred_signals(relay) as signals:
        try:
            for function in functions:
                if not signals:
                    (process := context.Process(target=_be_child, args=(function,))).start()
                    processes.append(process)
                    if signals:  # it came while this one was starting
                        process.terminate()
            yield processes, signals
        finally:
            for process in processes:
                process.kill()
                process.join()


def _be_child(function: Callable[[], None]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
