"""Moves a block's shared expert into the time in which its tokens are in flight."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from polymoe.nn.moe.experts import Shared, dispatch_locally
from polymoe.parallel.exchange.exchange import Exchange
from polymoe.parallel.exchange.overlap import Overlap


def dispatch_with_overlap(
    exchange: Exchange,
    overlap: Overlap,
    experts: nn.Module,
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    shared: Shared,
) -> Tensor:
    """This is the dispatcher of a `polymoe.MoE`, which hands over its shared expert before running it."""
    if shared is not None and overlap.uses("shared"):
        exchange.schedule(shared := cache(shared))
    return dispatch_locally(experts, x_NH, expert_NK, weight_NK, shared)


def can_move(shared: nn.Module) -> bool:
    """A linear layer is only the shared expert's gate. One with more arguments depends on the router."""
    return not isinstance(shared, nn.Linear) and len(inspect.signature(shared.forward).parameters) == 1


class MovedSharedExpert:
    """A transformers block calls its shared expert itself. One that is called before the experts is deferred,
    and one that is called after them has run ahead on the block's input."""

    def __init__(self, block: nn.Module, shared: nn.Module, exchange: Exchange, overlap: Overlap) -> None:
        self._exchange, self._overlap, self._run = exchange, overlap, shared.forward
        self._ahead: tuple[Tensor, Callable[[], Tensor]] | None = None
        block.register_forward_pre_hook(self._enter)
        shared.forward = self._forward

    def _enter(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        self._ahead = None
        self._exchange.schedule(None)
        if args and self._overlap.uses("shared"):
            self._exchange.schedule(result := cache(partial(self._run, args[0])))
            self._ahead = args[0], result

    def _forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = *args, *kwargs.values()
        ahead, self._ahead = self._ahead, None
        if ahead is None or not _is_same_data(x, ahead[0]):
            self._exchange.schedule(None)
            return self._run(x)
        if not self._exchange.has_scheduled:
            return ahead[1]().view(*x.shape[:-1], -1) if x.shape != ahead[0].shape else ahead[1]()
        self._exchange.schedule(result := cache(partial(self._run, x)))
        return _LazyTensor(result)


def _is_same_data(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    is_view = first.data_ptr() == second.data_ptr() and first.is_contiguous() and second.is_contiguous()
    return is_view and first.numel() == second.numel() > 0 and first.shape[-1] == second.shape[-1]


class _LazyTensor:
    """Stands in for a tensor, which is computed at its first use unless that has happened by then."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute = compute

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_computed(args), **{key: _computed(value) for key, value in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compute(), name)

    def __add__(self, other: Any) -> Tensor:
        return self._compute() + other

    def __mul__(self, other: Any) -> Tensor:
        return self._compute() * other

    __radd__, __rmul__ = __add__, __mul__


def _computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return value._compute() if isinstance(value, _LazyTensor) else value
