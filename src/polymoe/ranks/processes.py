"""Starts and ends this host's processes, and holds signals back until their work is saved. It imports no torch."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import IO, NoReturn


@contextmanager
def child_processes(
    function: Callable[[int], None], count: int, start_method: str
) -> Iterator[tuple[list[BaseProcess], list[int]]]:
    """Calls `function(index)` in so many new processes, and kills those that are left when the block ends.

    It also yields the signals that have come so far. The children get the first as SIGTERM, and this process acts on it
    after the block.
    """
    from torch.multiprocessing.spawn import start_processes

    processes: list[BaseProcess] = []

    def relay() -> None:
        for process in processes:
            process.terminate()

    with deferred_signals(relay) as signals:
        try:
            for index in range(count):  # one at a time, so that a start that fails halfway leaves no child unknown
                context = start_processes(_run_child, (function, index), join=False, start_method=start_method)
                processes += context.processes
            if signals:  # it came while they were starting
                relay()
            yield processes, signals
        finally:
            for process in processes:
                process.kill()
                process.join()


def start_fork_server(modules: list[str]) -> None:
    """The server outlives a signal to the whole process group. Otherwise its children would be taken for dead while
    they save their work."""
    forkserver.set_forkserver_preload(modules)
    resource_tracker.ensure_running()  # first, since its start unblocks SIGTERM
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_child(_: int, function: Callable[[int], None], index: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})  # a fork server has blocked them
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        function(index)
    except KeyboardInterrupt:  # PyTorch would report success
        sys.exit(128 + signal.SIGINT)
    except Exception:  # PyTorch would leave the traceback in a temporary file
        sys.exit(traceback.format_exc().rstrip())


def _end_with_parent() -> None:
    """PyTorch only sends SIGINT, which training defers, and under a fork server it watches that server instead."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def exit_at_once(status: int) -> NoReturn:
    """An ordinary exit would wait for collectives that never end."""
    flush(sys.stdout, sys.stderr)
    os._exit(status)


def flush(*streams: IO[str]) -> None:
    for stream in streams:
        with suppress(OSError, ValueError, AttributeError):  # its reader may be gone
            stream.flush()


def loopback_only() -> dict[str, str]:
    """Returns the environment for ranks on one host. Without it, gloo looks up the host's name."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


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
