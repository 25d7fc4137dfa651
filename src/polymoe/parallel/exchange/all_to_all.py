"""Makes an all-to-all two autograd nodes, one that starts it and one that waits for it.

In backward they swap roles. Autograd runs nodes in the reverse order of their making, so whatever hides an exchange in
forward hides the exchange of its gradient too, and every rank starts its collectives in the same order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.ranks.collectives import InFlight

Send = Callable[[Tensor], InFlight]


class AllToAll:
    """One differentiable all-to-all. `send` starts it in forward, and `send_gradient` starts its reverse."""

    def __init__(self, send: Send, send_gradient: Send) -> None:
        self._send, self._send_gradient = send, send_gradient
        self._in_flight: list[InFlight] = []

    def start(self, *tensors: Tensor, differentiate: bool = False) -> Tensor:
        """Returns a handle for `wait`, which is an empty tensor. With `differentiate`, backward comes here even if
        these tensors need no gradient, as it must when another rank's do."""
        return _Start.apply(self, tensors[0].new_empty(0).requires_grad_(differentiate), *tensors)

    def wait(self, handle: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, handle)

    def _begin(self, tensors: Sequence[Tensor], is_gradient: bool) -> None:
        send = self._send_gradient if is_gradient else self._send
        self._in_flight = [send(tensor.detach()) for tensor in tensors]

    def _finish(self) -> tuple[Tensor, ...]:
        results, self._in_flight = self._in_flight, []
        return tuple(result.wait() for result in results)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_to_all: AllToAll, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.all_to_all = all_to_all
        all_to_all._begin(tensors, is_gradient=False)
        return torch.empty_like(anchor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.all_to_all._finish()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, all_to_all: AllToAll, handle: Tensor) -> tuple[Tensor, ...]:
        ctx.all_to_all = all_to_all
        return all_to_all._finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        ctx.all_to_all._begin(gradients, is_gradient=True)
        return None, gradients[0].new_empty(0)


def in_backward(
    handles: Sequence[Tensor], work: Callable[[], Sequence[Tensor] | None], weights: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """Returns new handles. Backward does `work` while all their gradients are in flight, and what that returns are the
    gradients of `weights`."""
    return _InBackward.apply(work, len(handles), *handles, *weights)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], Any], num_handles: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.work = work
        return tuple(torch.empty_like(handle) for handle in tensors[:num_handles])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *handles: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *handles, *(ctx.work() or ())
