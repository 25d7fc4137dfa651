"""Load balancing for any router: counts of the experts' choices, the loss, and the update of a correction bias.

The loss is Switch Transformer's (arXiv 2101.03961). For a layer it is E * sum_e f_e * mean(p_e), with p the router's
probabilities and f each expert's share of the choices: 1 when routing is uniform, for any K. A step's f is known only
after its last microbatch, so by default the gradient uses the f of the step before. The loss is then a plain sum over
tokens, however the step is divided, and since f covers the whole mixture, single tasks remain free to specialise.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Sums a tensor over all ranks. Injected, since collectives do not belong in this package.
Reduction = Callable[[Tensor], Tensor]


class LayerRouting(NamedTuple):
    probabilities_NE: Tensor
    expert_NK: Tensor


def count_choices(expert_NK: Tensor, num_experts: int, group_N: Tensor | None = None, num_groups: int = 1) -> Tensor:
    """Returns [groups, experts], in int64. An expert or a group outside its range, such as -1, is not counted."""
    # Those land in a border around the table, so that the host does not wait for a GPU to pick them out.
    width = num_experts + 2
    key_NK = expert_NK.long().clamp(-1, num_experts).add_(width + 1)
    if group_N is not None:
        key_NK.add_(group_N.clamp(-1, num_groups)[:, None], alpha=width)
    counts = key_NK.new_zeros((num_groups + 2) * width).scatter_add_(
        0, key_NK.flatten(), key_NK.new_ones(key_NK.numel())
    )
    return counts.view(-1, width)[1:-1, 1:-1]


def shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=-1, keepdim=True).clamp(min=1)


def weigh_gradient(values: Tensor, weights: Tensor | None) -> Tensor:
    """The values stay as they are, so that what is logged does not depend on the tasks' weights."""
    return values if weights is None else values.detach() + (values - values.detach()) * weights.to(values)


class BalanceLoss:
    def __init__(self, reduce: Reduction = lambda local: local) -> None:
        self._reduce = reduce
        self.shares_LE: Tensor | None = None
        self._sums_2LE: Tensor | None = None  # choices and probabilities of the current step

    def add(self, layers: Sequence[LayerRouting], is_real_N: Tensor, weight_N: Tensor | None = None) -> Tensor:
        """Counts a microbatch and returns its loss summed over tokens, to be divided by the step's token count."""
        counts, sums = [], []
        for probabilities_NE, expert_NK in layers:
            probabilities_NE = weigh_gradient(probabilities_NE, None if weight_N is None else weight_N[:, None])
            sums.append(probabilities_NE.masked_fill(~is_real_N[:, None], 0).sum(dim=0))
            is_real_NK = is_real_N[:, None].expand_as(expert_NK).to(sums[-1].dtype)
            counts.append(torch.zeros_like(sums[-1]).index_add_(0, expert_NK.flatten(), is_real_NK.flatten()))
        counts_LE, sums_LE = torch.stack(counts), torch.stack(sums)
        sums_2LE = torch.stack([counts_LE, sums_LE.detach()]).double()
        self._sums_2LE = sums_2LE if self._sums_2LE is None else self._sums_2LE + sums_2LE
        return sums_LE.new_zeros(()) if self.shares_LE is None else _loss(self.shares_LE, sums_LE)

    def finish_step(self) -> Tensor:
        """Adopts this step's shares for the next, and returns this step's loss under its own shares."""
        assert self._sums_2LE is not None
        totals_2LE, self._sums_2LE = self._reduce(self._sums_2LE), None
        shares_LE, probabilities_LE = (totals_2LE / totals_2LE.sum(dim=-1, keepdim=True)).float()
        self.shares_LE = shares_LE
        return _loss(shares_LE, probabilities_LE)


def _loss(shares_LE: Tensor, probabilities_LE: Tensor) -> Tensor:
    return shares_LE.shape[1] * (shares_LE * probabilities_LE).sum(dim=-1).mean()


@torch.no_grad()
def update_correction_bias(bias: Tensor, counts_E: Tensor, rate: float, even_E: Tensor | None = None) -> None:
    """Moves each expert's bias, [E] or [1, E], by `rate` toward its even load, which by default is the mean.

    This balances without a loss (Wang et al., arXiv 2408.15664).
    """
    if bias.dtype.itemsize < 4:
        bias.data = bias.float()  # a step this small vanishes in 16 bits
    shortfall_E = counts_E.sum() - counts_E * len(counts_E) if even_E is None else even_E - counts_E
    bias.add_(shortfall_E.sign().to(bias), alpha=rate)
