"""Brings tokens to their experts and the results back. Expert parallelism replaces this from outside."""

from collections.abc import Callable

from torch import Tensor, nn

# Computes the shared expert's output. It is handed over unrun, so that it can run while tokens are in flight.
Shared = Callable[[], Tensor] | None
Dispatcher = Callable[[nn.Module, Tensor, Tensor, Tensor, Shared], Tensor]


def dispatch_locally(experts: nn.Module, x_NH: Tensor, expert_NK: Tensor, weight_NK: Tensor, shared: Shared) -> Tensor:
    y_NH = experts(x_NH, expert_NK, weight_NK)
    return y_NH if shared is None else y_NH + shared()
