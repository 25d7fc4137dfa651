"""Keeps ranks with unequal work together in their forward passes through a model whose layers need them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import nn

from polymoe.errors import UserError
from polymoe.parallel.exchange.all_to_all import CallInfo, TokenCounts
from polymoe.parallel.exchange.exchange import Exchange
from polymoe.parallel.mesh import Mesh
from polymoe.parallel.tensor.plan import TensorPlan
from polymoe.ranks.collectives import LostRank, Ranks
from polymoe.ranks.failures import failing_together, share_failure

_NO_MODULE = -1


class _AllDone(BaseException):
    """Leaves the passes. It is no `Exception`, which the user's function around the model might catch."""


@contextmanager
def in_lockstep(
    mesh: Mesh,
    exchanges: Mapping[nn.Module, Exchange],
    units: Sequence[nn.Module],
    plan: TensorPlan | None,
    device: torch.device,
    idle: Callable[[], object],
) -> Iterator[None]:
    """At each module that communicates, the ranks learn whether any still has work. That is an exchange, a unit of
    FSDP, or a split body and its first layer. A rank that has left the `with` block calls `idle`, which runs the
    model on anything, until none has. They fail together."""
    world, what = mesh.world, "its forward passes"
    # From each of these modules on, ranks exchange tokens until the one that it names has ended.
    ends = {module: module for module in exchanges} | ({plan.layers[0]: plan.body} if plan else {})
    if not (modules := list(dict.fromkeys([*ends, *units, *ends.values()]))):
        with failing_together(world, what):
            yield
        return
    steps = _Barriers(world) if units or plan or mesh.replicas.size > 1 else _InCounts(mesh.experts, device)
    try:
        with ExitStack() as hooks, suppress(_AllDone):
            for number, module in enumerate(modules):
                enter = partial(steps.enter, number, ends.get(module))
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(steps.leave))
                if isinstance(steps, _InCounts):
                    hooks.callback(setattr, exchanges[module], "lockstep", exchanges[module].lockstep)
                    exchanges[module].lockstep = steps
            yield
            steps.wait_for_the_rest(idle)
    except Exception as error:
        # In the middle of an exchange the others hear nothing but this process ending.
        if not isinstance(error, LostRank) and not steps.exchanging:
            steps.give_up()
            share_failure(world, what, error)
        raise
    share_failure(world, what, None)


class _Steps(ABC):
    """The ranks compare where they are and whether they still have work."""

    def __init__(self) -> None:
        self._count = 0
        self.is_busy, self._is_done = True, False
        self.exchanging: set[nn.Module] = set()

    def enter(self, number: int, end: nn.Module | None, module: nn.Module, _: object) -> None:
        self._stop_if_done()
        self._before(number)
        if end is not None:
            self.exchanging.add(end)

    def leave(self, module: nn.Module, *_: object) -> None:
        self.exchanging.discard(module)

    def wait_for_the_rest(self, idle: Callable[[], object]) -> None:
        self.is_busy = False
        while True:
            before = self._count
            idle()
            if self._count == before:
                self._stop_if_done()
                self._compare(_NO_MODULE)

    def give_up(self) -> None:
        with suppress(_AllDone):
            self._stop_if_done()
            self._compare(_NO_MODULE, has_failed=True)

    @abstractmethod
    def _before(self, number: int) -> None:
        """Runs before the module of this number communicates."""

    @abstractmethod
    def _compare(self, number: int, has_failed: bool = False) -> None:
        """Sends a message of its own, and passes the answers to `_decide`."""

    def _stop_if_done(self) -> None:
        if self._is_done:
            raise _AllDone

    def _decide(self, any_failed: bool, any_is_busy: bool, are_apart: bool) -> None:
        self._count += 1
        self._is_done = any_failed or not any_is_busy or are_apart
        if self._is_done:
            self.exchanging.clear()
        if any_failed or not any_is_busy:
            raise _AllDone
        if are_apart:
            raise UserError("The ranks run different parts of a split or sharded model. Every pass must be the same.")


class _InCounts(_Steps):
    """An exchange begins with the counts' message, which carries this too. It reaches only the ranks that share the
    experts, so replicas would not hear of a failure."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        super().__init__()
        self._ranks, self._device = ranks, device

    def hear(self, calls: Sequence[CallInfo]) -> None:
        any_failed, any_is_busy = any(call.has_failed for call in calls), any(call.is_busy for call in calls)
        self._decide(any_failed, any_is_busy, len({call.layer for call in calls}) > 1)

    def _before(self, number: int) -> None:
        """The exchange calls `hear`."""

    def _compare(self, number: int, has_failed: bool = False) -> None:
        call = CallInfo(number, False, False, 0, False, self.is_busy, has_failed)
        no_tokens = torch.zeros(0, 1, dtype=torch.long, device=self._device)
        self.hear(TokenCounts(self._ranks, "the other ranks' next pass", no_tokens, call).calls)


class _Barriers(_Steps):
    """A message between the hosts goes before each module, since FSDP's all-gather can carry nothing else."""

    def __init__(self, world: Ranks) -> None:
        super().__init__()
        self._world = world

    def _before(self, number: int) -> None:
        self._compare(number)

    def _compare(self, number: int, has_failed: bool = False) -> None:
        state = torch.tensor([has_failed, self.is_busy, number, -number], device="cpu")
        any_failed, any_is_busy, highest, minus_lowest = self._world.max(state, "the other ranks' next pass").tolist()
        self._decide(any_failed, any_is_busy, highest != -minus_lowest)
