"""Moves tokens between ranks. A token goes to a rank once, however many of its experts live there.

An all-to-all is two autograd nodes, one that starts it and one that waits for it, and in backward they swap roles.
Autograd runs nodes in the reverse order of their making, so whatever hides an exchange in forward hides the exchange of
its gradient too, and every rank starts its collectives in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.errors import UserError
from polymoe.kernels.devices import to_device
from polymoe.parallel.exchange import fp8
from polymoe.ranks.collectives import InFlight, Ranks

# Tokens are counted in this many parts, since how many chunks to make of them is agreed in the same message.
MAX_CHUNKS = 4


@dataclass(frozen=True)
class Route:
    """A route dispatches one chunk to its experts and combines the results. Each is the other's gradient."""

    ranks: Ranks
    what: str
    token_R: Tensor  # by rank, then by token
    by_token_R: Tensor  # the rows of the first token, then those of the second, and so on
    first_row_N: Tensor  # where each token's begin in that list
    sent: list[int]
    received: list[int]
    received_choices: int

    def dispatch(self, x_NH: Tensor, out: Tensor | None = None) -> InFlight:
        return self.ranks.exchange(x_NH.index_select(0, self.token_R), self.sent, self.received, self.what, out)

    def dispatch_in_fp8(self, x_NH: Tensor, out: Tensor | None = None) -> InFlight:
        """The rows for this rank's own experts are rounded too, so the result does not depend on where those live."""
        arriving = self.dispatch(fp8.encode(x_NH)).then(partial(fp8.decode, size=x_NH.shape[1], dtype=x_NH.dtype))
        return arriving if out is None else arriving.then(out.copy_)

    def combine(self, y_RH: Tensor) -> InFlight:
        return self.ranks.exchange(y_RH, self.received, self.sent, self.what).then(self._sum_by_token)

    def _sum_by_token(self, y_RH: Tensor) -> Tensor:
        """The sum has a fixed order, which `index_add` does not keep on a GPU."""
        if not len(y_RH):
            return y_RH.new_zeros(len(self.first_row_N), y_RH.shape[1])
        return F.embedding_bag(self.by_token_R, y_RH, self.first_row_N, mode="sum")


class CallInfo(NamedTuple):
    """Each rank sends this description of its call of a layer along with its counts."""

    layer: int
    has_grad_mode: bool
    needs_input_gradient: bool
    num_choices: int
    is_measured: bool  # by the monitor, which suspends overlap
    is_busy: bool = True  # in lockstep, a rank whose work is done only serves the others
    has_failed: bool = False
    sends_fp8: bool = False


class Lockstep(Protocol):
    """Ranks with unequal work learn from the counts' message when to stop."""

    is_busy: bool

    def hear(self, calls: Sequence[CallInfo]) -> None:
        """Raises if the ranks are not to go on with this call."""


class TokenCounts:
    """Exchanges the counts of one call of a layer. This is the one place where the host waits for the device."""

    def __init__(
        self, ranks: Ranks, name: str, owner_NK: Tensor, call: CallInfo, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`owner_NK` has each choice's rank, or `ranks.size` for one that is skipped. No rank gets past the counts
        before the slowest has sent its own, so work `meanwhile` evens out their loads."""
        self._ranks, self._name = ranks, name
        self._bounds = [len(owner_NK) * part // MAX_CHUNKS for part in range(MAX_CHUNKS + 1)]
        choices_NP = owner_NK.new_zeros(len(owner_NK), ranks.size + 1, dtype=torch.int32)
        choices_NP = choices_NP.scatter_add_(1, owner_NK, torch.ones_like(owner_NK, dtype=torch.int32))[:, :-1]
        self._goes_NP = choices_NP > 0
        counts = [part[a:b].sum(dim=0) for part in (self._goes_NP, choices_NP) for a, b in pairwise(self._bounds)]
        call_info = to_device(torch.tensor(call, device="cpu"), owner_NK.device).expand(ranks.size, -1)
        outgoing = torch.cat([torch.stack(counts, dim=1), call_info], dim=1)
        ones = [1] * ranks.size
        incoming = ranks.exchange(outgoing, ones, ones, f"the token counts of {name}")
        meanwhile()
        self._outgoing, self._incoming = torch.stack([outgoing, incoming.wait()]).tolist()
        self.calls = [CallInfo(*row[2 * MAX_CHUNKS :]) for row in self._incoming]

    def require_like_calls(self) -> None:
        name = self._name
        if len({(other.layer, other.has_grad_mode) for other in self.calls}) > 1:
            raise UserError(
                f"{name}: another rank is in another layer, or differs in no_grad. All ranks must run the same passes: "
                "give one that has no data left a padded batch, and evaluate with polymoe.evaluate(..., model=model)."
            )
        if len({other.is_measured for other in self.calls}) > 1:
            raise UserError(
                f"{name}: only some ranks are inside a monitor's `record` or `without_overlap`. Use them alike on all "
                "ranks, also around a batch of padding, since a rank's experts get the others' tokens."
            )

    def routes(self, chunks: int) -> list[Route]:
        return [self._route(*parts) for parts in pairwise(range(0, MAX_CHUNKS + 1, MAX_CHUNKS // chunks))]

    def _route(self, start: int, stop: int) -> Route:
        goes_NP = self._goes_NP[self._bounds[start] : self._bounds[stop]]
        sent, received = ([sum(row[start:stop]) for row in rows] for rows in (self._outgoing, self._incoming))
        token_R = goes_NP.T.nonzero_static(size=sum(sent))[:, 1].contiguous()
        copies_N = goes_NP.sum(dim=1)
        return Route(
            ranks=self._ranks,
            what=f"the token exchange of {self._name}",
            token_R=token_R,
            by_token_R=token_R.argsort(stable=True),
            first_row_N=copies_N.cumsum(0) - copies_N,
            sent=sent,
            received=received,
            received_choices=sum(sum(row[MAX_CHUNKS + start : MAX_CHUNKS + stop]) for row in self._incoming),
        )


def for_sending(x_NH: Tensor) -> Tensor:
    """Under autocast the next product would round the tokens anyway, and they take half the bytes."""
    device = x_NH.device.type
    is_cast = torch.is_autocast_enabled(device) and x_NH.dtype != torch.float64
    return x_NH.to(torch.get_autocast_dtype(device)) if is_cast else x_NH


class Transfer(NamedTuple):
    """Starts a tensor on its way in forward, and its gradient on the way back."""

    send: Callable[[Tensor], InFlight]
    send_gradient: Callable[[Tensor], InFlight]


class AllToAll:
    """One differentiable all-to-all, of a tensor for each transfer."""

    def __init__(self, *transfers: Transfer) -> None:
        self._transfers = transfers
        self._in_flight: list[InFlight] = []

    def start(self, *tensors: Tensor, differentiate: bool = False) -> Tensor:
        """Returns a handle for `wait`, which is an empty tensor. With `differentiate`, backward comes here even if
        these tensors need no gradient, as it must when another rank's do."""
        return _Start.apply(self, tensors[0].new_empty(0).requires_grad_(differentiate), *tensors)

    def wait(self, handle: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, handle)

    def _begin(self, tensors: Sequence[Tensor], is_gradient: bool) -> None:
        sends = (transfer.send_gradient if is_gradient else transfer.send for transfer in self._transfers)
        self._in_flight = [send(tensor.detach()) for send, tensor in zip(sends, tensors, strict=True)]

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
