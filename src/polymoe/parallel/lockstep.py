"""Keeps ranks with unequal work together in their forward passes through a model whose layers need them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import nn

from polymoe.errors import UserError
from polymoe.nn.local_experts import local_experts
from polymoe.ranks.collectives import LostRank, Ranks
from polymoe.ranks.failures import failing_together, share_failure


class _AllDone(BaseException):
    """Leaves the passes. It is no `Exception`, which the user's function around the model might catch."""


@contextmanager
def in_lockstep(world: Ranks, modules: Sequence[nn.Module], idle: Callable[[], object]) -> Iterator[None]:
    """`modules` are those that communicate. Before each of them the ranks ask whether any still has work. A rank that
    has left the `with` block calls `idle`, which runs the model on anything, until none has. They fail together."""
    barriers, what = _Barriers(world), "its forward passes"
    if not modules:
        with failing_together(world, what):
            yield
        return
    try:
        with ExitStack() as hooks, suppress(_AllDone):
            for number, module in enumerate(modules):
                hooks.enter_context(module.register_forward_pre_hook(partial(barriers.enter, number), prepend=True))
                hooks.enter_context(module.register_forward_hook(barriers.leave))
            yield
            barriers.wait_for_the_rest(idle)
    except Exception as error:
        # In the middle of an exchange the others hear nothing but this process ending.
        if not isinstance(error, LostRank) and not barriers.is_exchanging:
            barriers.give_up()
            share_failure(world, what, error)
        raise
    share_failure(world, what, None)


class _Barriers:
    """Before each module that communicates, the ranks compare where they are and whether they still have work."""

    def __init__(self, world: Ranks) -> None:
        self._world, self._count = world, 0
        self._is_busy, self._is_done, self.is_exchanging = True, False, False

    def enter(self, number: int, module: nn.Module, _: object) -> None:
        self._sync(number)
        self.is_exchanging = local_experts(module) is not None

    def leave(self, *_: object) -> None:
        self.is_exchanging = False

    def wait_for_the_rest(self, idle: Callable[[], object]) -> None:
        self._is_busy = False
        while True:
            before = self._count
            idle()
            if self._count == before:
                self._sync(-1)

    def give_up(self) -> None:
        with suppress(_AllDone):
            self._sync(-1, has_failed=True)

    def _sync(self, number: int, has_failed: bool = False) -> None:
        if self._is_done:
            raise _AllDone
        self._count += 1
        state = torch.tensor([has_failed, self._is_busy, number, -number], device="cpu")
        any_failed, any_is_busy, highest, minus_lowest = self._world.max(state, "the other ranks' next pass").tolist()
        self._is_done = any_failed or not any_is_busy or highest != -minus_lowest
        if any_failed or not any_is_busy:
            raise _AllDone
        if self._is_done:
            raise UserError("The ranks run different parts of a split or sharded model. Every pass must be the same.")
