"""Decides which ways to overlap an all-to-all with computation apply at the moment, and runs paired passes.

Paired passes run one microbatch's forward pass and the previous one's backward pass by turns. Each has a thread, but
only one runs, and it yields where it would otherwise wait for an exchange. So the model's code stays as it is, and the
order of collectives does not depend on timing.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from polymoe.errors import UserError, suggest
from polymoe.nn.context import has_saved_tensors_hooks
from polymoe.parallel.exchange.all_to_all import MAX_CHUNKS

T = TypeVar("T")

_AUTO_KINDS = ("shared", "chunks", "weights", "paired")
KINDS = (*_AUTO_KINDS, "resend")
# An expert's part of a chunk needs this many rows and multiply-adds, or a fast link loses more than a slow one gains.
_MIN_ROWS, _MIN_WORK = 512, 1 << 28
# Where only a step's first and last microbatch are chunked, smaller chunks cost as little.
_MIN_ROWS_AT_ENDS, _MIN_WORK_AT_ENDS = 96, 1 << 25
# The same for one rank's tokens in the linear layers of a block that is split over tensor ranks.
_MIN_BLOCK_ROWS, _MIN_BLOCK_WORK = 128, 1 << 25


class Overlap:
    """All layers of a model share one."""

    def __init__(self, setting: str | Sequence[str], shard: bool, place: str) -> None:
        names = {setting} if isinstance(setting, str) else set(setting)
        for name in names - {"auto", "none", *KINDS}:
            raise UserError(f"{place}: found {name!r}. {suggest(str(name), ['auto', 'none', *KINDS])}")
        if "none" in names and len(names) > 1:
            raise UserError(f"{place}: found 'none' beside other kinds. Give it alone.")
        self._place, self._asked = place, names & set(KINDS)
        self._kinds = self._asked | set(_AUTO_KINDS if "auto" in names else ())
        if shard:
            self._rule_out_pairing("sharding, which holds a layer's whole weights for one pass at a time")
        self.pairing = Pairing()
        self.is_suspended = False
        self._paired_passes = 0
        self._passes = defaultdict[object, set[str]](set)  # the kinds that each module has run in this microbatch

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before

    @contextmanager
    def microbatch(self, number: int, total: int) -> Iterator[None]:
        """A step's first forward pass and its last backward pass have no partner. `number` counts from 1."""
        self._paired_passes = self.uses("paired") * ((number > 1) + (number < total))
        self._passes.clear()
        try:
            yield
        finally:
            self._paired_passes = 0

    def uses(self, kind: str) -> bool:
        return kind in self._kinds and not self.is_suspended

    def chunks(self, rows_per_expert: float, expert_size: int) -> int:
        if not self.uses("chunks"):
            return 1
        most = min(rows_per_expert / _MIN_ROWS, rows_per_expert * expert_size / _MIN_WORK)
        fitting = MAX_CHUNKS if most >= MAX_CHUNKS else 2 if most >= 2 else 1
        halves_fit = rows_per_expert >= 2 * max(_MIN_ROWS_AT_ENDS, _MIN_WORK_AT_ENDS / max(expert_size, 1))
        if "chunks" in self._asked or (self._paired_passes == 1 and halves_fit):
            return max(fitting, 2)
        return 1 if self._paired_passes == 2 else fitting

    def chunks_products(self, rows: int, block_size: int) -> bool:
        """Says whether a split block multiplies each tensor rank's rows apart, while the others' are in flight."""
        is_large = rows >= _MIN_BLOCK_ROWS and rows * block_size >= _MIN_BLOCK_WORK
        return self.uses("chunks") and ("chunks" in self._asked or (is_large and self._paired_passes < 2))

    def note_pass(self, module: object) -> None:
        """Every module that communicates calls this in its forward pass."""
        self._passes[module].add(
            "hooked" if has_saved_tensors_hooks() else "plain" if torch.is_grad_enabled() else "no_grad"
        )

    def may_pair(self) -> bool:
        """Says whether the backward pass can wait for the next microbatch. Checkpointing shows by hooks on saved
        tensors, or by running first without gradients. Beside a pass with them, one without is a reference model's."""
        if any("hooked" in kinds or kinds == {"no_grad"} for kinds in self._passes.values()):
            self.rule_out_recomputation()
        return self.uses("paired")

    def _rule_out_pairing(self, reason: str) -> None:
        if "paired" in self._asked:
            raise UserError(f"{self._place}: 'paired' cannot work with {reason}. Leave it out, or use 'auto'.")
        self._kinds.discard("paired")

    def rule_out_recomputation(self) -> None:
        self._rule_out_pairing("recomputation, which would run two forward passes through one layer at once")


class Pairing:
    """Runs a forward pass and a backward pass by turns."""

    def __init__(self) -> None:
        self._turns: _Turns | None = None
        self._spare_work: Callable[[], object] | None = None
        # One lasting thread, since each new one would start its own team of OpenMP threads.
        self._backward_thread = ThreadPoolExecutor(1, "polymoe-backward")

    def pause(self) -> None:
        """Lets the other pass run up to its next exchange, if there is another."""
        if self._turns is not None:
            self._turns.switch()

    def pause_before(self, work: Callable[[], T]) -> T:
        """Pauses, and then does the work, unless the other pass has done it while it had to wait."""
        once = self._spare_work = cache(work)
        try:
            self.pause()
        finally:
            self._spare_work = None
        return once()

    def do_spare_work(self) -> None:
        if self._spare_work is not None:
            self._spare_work()

    def run(self, forward: Callable[[], T], loss: Tensor) -> T:
        """Forward stays on this thread, with its autocast and other thread-local settings. It goes first, which puts a
        long stretch of the other pass after each message: attention after the experts, and the reverse."""
        turns = self._turns = _Turns()
        stream = torch.cuda.current_stream(loss.device) if loss.is_cuda else None

        def run_backward() -> None:
            turns.wait()
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            # On autograd's own CUDA thread, a paused pass would block any backward call inside `forward`.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()

        backward = self._backward_thread.submit(turns.run, run_backward)
        try:
            return turns.run(forward)
        finally:
            error, self._turns = backward.exception(), None
            if error is not None and not isinstance(error, _OtherPassFailed):
                raise error from None


class _OtherPassFailed(Exception):
    """Unwinds a pass whose partner has raised."""


class _Turns:
    """Lets only one of two threads run at a time."""

    def __init__(self) -> None:
        self._forward_thread = threading.current_thread()
        self._may_run = threading.Semaphore(0), threading.Semaphore(0)
        self._one_has_ended = self._one_has_failed = False

    @property
    def _side(self) -> int:
        return int(threading.current_thread() is not self._forward_thread)

    def wait(self) -> None:
        self._may_run[self._side].acquire()
        if self._one_has_failed:
            raise _OtherPassFailed

    def switch(self) -> None:
        if self._one_has_failed:
            raise _OtherPassFailed
        if not self._one_has_ended:
            self._may_run[1 - self._side].release()
            self.wait()

    def run(self, function: Callable[[], T]) -> T:
        try:
            return function()
        except BaseException:
            self._one_has_failed = True
            raise
        finally:
            self._one_has_ended = True
            self._may_run[1 - self._side].release()
