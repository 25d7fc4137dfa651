"""Works out which tokens go to which rank. A token goes to a rank once, however many of its experts live there."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError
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


class TokenCounts:
    """Exchanges the counts of one call of a layer. This is the one place where the host waits for the device."""

    def __init__(self, ranks: Ranks, name: str, owner_NK: Tensor, call: CallInfo) -> None:
        """`owner_NK` has each choice's rank, or `ranks.size` for one that is skipped."""
        self._ranks, self._name = ranks, name
        self._bounds = [len(owner_NK) * part // MAX_CHUNKS for part in range(MAX_CHUNKS + 1)]
        choices_NP = owner_NK.new_zeros(len(owner_NK), ranks.size + 1, dtype=torch.int32)
        choices_NP = choices_NP.scatter_add_(1, owner_NK, torch.ones_like(owner_NK, dtype=torch.int32))[:, :-1]
        self._goes_NP = choices_NP > 0
        counts = [part[a:b].sum(dim=0) for part in (self._goes_NP, choices_NP) for a, b in pairwise(self._bounds)]
        call_info = torch.tensor(call, device="cpu").to(owner_NK.device, non_blocking=True).expand(ranks.size, -1)
        outgoing = torch.cat([torch.stack(counts, dim=1), call_info], dim=1)
        ones = [1] * ranks.size
        incoming = ranks.exchange(outgoing, ones, ones, f"the token counts of {name}").wait()
        self._outgoing, self._incoming = torch.stack([outgoing, incoming]).tolist()
        self.calls = [CallInfo(*row[2 * MAX_CHUNKS :]) for row in self._incoming]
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
