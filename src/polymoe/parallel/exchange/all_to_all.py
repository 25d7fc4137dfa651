"""An exchange as two autograd nodes, one that starts it and one that waits for it.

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


class Transfer:
    def __init__(self, forth: Send, back: Send) -> None:
        self.forth, self.back = forth, back
        self.flights: list[InFlight] = []

    def start(self, *tensors: Tensor, differentiate: bool = False) -> Tensor:
        """Returns an empty ticket for `wait`. With `differentiate`, backward comes here even if these tensors need no
        gradient, as it must when another rank's do."""
        return _Start.apply(self, tensors[0].new_empty(0).requires_grad_(differentiate), *tensors)

    def wait(self, ticket: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, ticket)

    def land(self) -> tuple[Tensor, ...]:
        flights, self.flights = self.flights, []
        return tuple(flight.wait() for flight in flights)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.transfer, transfer.flights = transfer, [transfer.forth(tensor.detach()) for tensor in tensors]
        return torch.empty_like(anchor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.transfer.land()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        return transfer.land()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        ctx.transfer.flights = [ctx.transfer.back(gradient) for gradient in gradients]
        return None, gradients[0].new_empty(0)


def in_backward(
    tickets: Sequence[Tensor], work: Callable[[], Sequence[Tensor] | None], weights: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """Returns new tickets. Backward does `work` while all their gradients are in flight, and what that returns are the
    gradients of `weights`."""
    return _InBackward.apply(work, len(tickets), *tickets, *weights)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], Any], num_tickets: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.work = work
        return tuple(torch.empty_like(ticket) for ticket in tensors[:num_tickets])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tickets: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *tickets, *(ctx.work() or ())
