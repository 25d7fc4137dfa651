"""Runs one microbatch's forward pass and the previous one's backward pass by turns.

Each has a thread, but only the holder of the baton runs, and it passes the baton where it would otherwise wait for an
exchange. So the model's code stays as it is, and the order of collectives does not depend on timing.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class _Abandoned(Exception):
    """The other pass has failed."""


class _Baton:
    def __init__(self) -> None:
        self._forward_thread = threading.current_thread()
        self._turns = threading.Semaphore(0), threading.Semaphore(0)
        self._one_has_ended = self._one_has_failed = False

    @property
    def _side(self) -> int:
        return int(threading.current_thread() is not self._forward_thread)

    def take(self) -> None:
        self._turns[self._side].acquire()
        if self._one_has_failed:
            raise _Abandoned

    def pass_on(self) -> None:
        if self._one_has_failed:
            raise _Abandoned
        if not self._one_has_ended:
            self._turns[1 - self._side].release()
            self.take()

    def run(self, function: Callable[[], T]) -> T:
        try:
            return function()
        except BaseException:
            self._one_has_failed = True
            raise
        finally:
            self._one_has_ended = True
            self._turns[1 - self._side].release()


class Pairing:
    def __init__(self) -> None:
        self._baton: _Baton | None = None
        # One lasting thread, since each new one would start its own team of OpenMP threads.
        self._backward_thread = ThreadPoolExecutor(1, "polymoe-backward")

    def pause(self) -> None:
        """Lets the other pass run up to its next exchange, if there is another."""
        if self._baton is not None:
            self._baton.pass_on()

    def run(self, forward: Callable[[], T], loss: Tensor) -> T:
        """Backward goes first. Forward stays on this thread, with its autocast and other thread-local settings."""
        baton = self._baton = _Baton()
        stream = torch.cuda.current_stream(loss.device) if loss.is_cuda else None

        def run_backward() -> None:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            # On autograd's own CUDA thread, a paused pass would block any backward call inside `forward`.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()

        def run_forward() -> T:
            baton.take()
            return forward()

        backward = self._backward_thread.submit(baton.run, run_backward)
        try:
            return baton.run(run_forward)
        finally:
            error, self._baton = backward.exception(), None
            if error is not None and not isinstance(error, _Abandoned):
                raise error from None
