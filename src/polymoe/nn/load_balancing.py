"""Load balancing for any router: counts of the experts' choices, the loss, and the update of a correction bias.

The loss is Switch Transformer's (arXiv 2101.03961). For a layer it is E * sum_e f_e * mean(p_e), with p the router's
probabilities and f each expert's share of the choices: 1 when routing is uniform, for any K. A step's f is known only
after its last microbatch, so by default the gradient uses the f of the step before. The loss is then a plain sum over
tokens, however the step is divided, and since f covers the whole mixture, single tasks remain free to specialise.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Sums a tensor over all ranks. Injected, since collectives do not belong in this package.
Reduction = Callable[[Tensor], Tensor]


def load_balancing_loss(expert_shares: Tensor, probabilities: Tensor, num_experts: int | Tensor) -> Tensor:
    """Reduces [..., E] to [..., 1]. It is linear, so `probabilities` may be one token's, or a sum or mean over many.

    `num_experts` counts those that are open to the token, which may be fewer than E.
    """
    return num_experts * (expert_shares * probabilities).sum(dim=-1, keepdim=True)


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


def by_occurrence(values: Tensor, source_M: Tensor | None) -> Tensor:
    """Repeats the row of a token that examples share, so that it counts as often as the data has it."""
    return values if source_M is None else values.index_select(0, source_M)


def shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=-1, keepdim=True).clamp(min=1)


def weigh_gradient(values: Tensor, weights: Tensor | None) -> Tensor:
    """The values stay as they are, so that what is logged does not depend on the tasks' weights."""
    return values if weights is None else values.detach() + (values - values.detach()) * weights.to(values)


@torch.no_grad()
def update_correction_bias(bias: Tensor, counts_E: Tensor, rate: float, even_E: Tensor | None = None) -> None:
    """Moves each expert's bias, [E] or [1, E], by `rate` toward its even load, which by default is the mean.

    This balances without a loss (Wang et al., arXiv 2408.15664).
    """
    if bias.dtype.itemsize < 4:
        bias.data = bias.float()  # a step this small vanishes in 16 bits
    shortfall_E = counts_E.sum() - counts_E * len(counts_E) if even_E is None else even_E - counts_E
    bias.add_(shortfall_E.sign().to(bias), alpha=rate)
