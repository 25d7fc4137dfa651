"""The layer's load-balancing loss (Switch Transformer, arXiv 2101.03961), in three scopes.

A token's loss is E * sum_e f_e * p_e, with E the size of its pool. The scope is the set of tokens whose choices give
the shares f. For "step" they are those of the step before, as in `nn/balance_loss.py`, and even before the first.
"""

import torch
from torch import Tensor, nn

from polymoe.nn.moe.options import Options
from polymoe.nn.moe.pools import Pools
from polymoe.nn.moe.recording import Run


class Balance(nn.Module):
    previous_counts: Tensor | None  # [P, E]; integers, which casting the model leaves alone

    def __init__(self, options: Options, pools: Pools) -> None:
        super().__init__()
        self.scope, self.pools = options.balance_scope, pools
        counts_PE = torch.zeros(len(pools), options.num_experts, dtype=torch.long) if self.scope == "step" else None
        self.register_buffer("previous_counts", counts_PE)

    def reset_parameters(self) -> None:
        if self.previous_counts is not None:
            self.previous_counts.zero_()

    def forward(self, run: Run, probabilities_NE: Tensor, chosen_NE: Tensor, counts_PE: Tensor) -> Tensor:
        """Each token's loss. `chosen_NE` marks the real tokens' choices, and `counts_PE` sums them by pool."""
        is_open_PE = self.pools.is_open_PE(counts_PE.device)
        pool = slice(None) if run.pool_N is None else run.pool_N
        size_P1 = is_open_PE.sum(dim=1, keepdim=True)
        if self.scope == "example":
            cost_NE = size_P1[pool] * shares(self._counts_of_own_example(run, chosen_NE))
        else:
            basis_PE = counts_PE if self.previous_counts is None else self.previous_counts
            basis_PE = torch.where(basis_PE.any(dim=1, keepdim=True), basis_PE, is_open_PE)
            cost_NE = (size_P1 * shares(basis_PE.to(counts_PE.dtype)))[pool]
        return (cost_NE * probabilities_NE).sum(dim=1)

    def _counts_of_own_example(self, run: Run, chosen_NE: Tensor) -> Tensor:
        assert run.example_N is not None
        # Ids may be anything. The first place of each among the sorted ones is below N, and needs no host.
        key_N = _first_places(run.example_N)
        if run.pool_N is not None:
            key_N = _first_places(key_N * len(self.pools) + run.pool_N)
        return torch.zeros_like(chosen_NE).index_add(0, key_N, chosen_NE)[key_N]

    def remember(self, counts_PE: Tensor) -> None:
        """A pool that had no tokens keeps its earlier counts."""
        if self.previous_counts is not None:
            counts_PE = counts_PE.to(self.previous_counts)
            self.previous_counts.copy_(torch.where(counts_PE.any(dim=1, keepdim=True), counts_PE, self.previous_counts))


def shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=-1, keepdim=True).clamp(min=1)


def _first_places(key_N: Tensor) -> Tensor:
    return torch.searchsorted(key_N.sort().values, key_N.contiguous())
