"""The layer's auxiliary losses that hold state or tables: load balancing and orthogonality."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.nn.load_balancing import count_choices, load_balancing_loss, shares
from polymoe.nn.moe.gating import full_precision
from polymoe.nn.moe.labels import Pools
from polymoe.nn.moe.options import Options


class LoadBalancingLoss(nn.Module):
    """Each pool is balanced by itself. The scope is the set of tokens whose choices give the experts' shares.

    For "step" they are the tokens of the step before, and the shares are even before the first step.
    """

    previous_counts: Tensor | None  # [P, E]; integers, which casting the model leaves alone

    def __init__(self, options: Options, pools: Pools) -> None:
        super().__init__()
        self.scope, self.pools, self._num_experts = options.balance_scope, pools, options.num_experts
        counts_PE = torch.zeros(len(pools), options.num_experts, dtype=torch.long) if self.scope == "step" else None
        self.register_buffer("previous_counts", counts_PE)

    def reset_parameters(self) -> None:
        if self.previous_counts is not None:
            self.previous_counts.zero_()

    def forward(
        self,
        probabilities_NE: Tensor,
        expert_NK: Tensor,
        counts_PE: Tensor,
        pool_N: Tensor | None,
        example_N: Tensor | None,
    ) -> Tensor:
        """Returns each token's loss. Padding has the choices -1, and `counts_PE` counts the choices by pool."""
        is_open_PE = self.pools.is_open_PE(counts_PE.device)
        pool = slice(None) if pool_N is None else pool_N
        if self.scope == "example":
            shares_NE = shares(self._example_counts_NE(expert_NK, pool_N, example_N).to(counts_PE.dtype))
        else:
            basis_PE = counts_PE if self.previous_counts is None else self.previous_counts
            basis_PE = torch.where(basis_PE.any(dim=1, keepdim=True), basis_PE, is_open_PE)
            shares_NE = shares(basis_PE.to(counts_PE.dtype))[pool]
        return load_balancing_loss(shares_NE, probabilities_NE, is_open_PE.sum(dim=1, keepdim=True)[pool]).squeeze(1)

    def _example_counts_NE(self, expert_NK: Tensor, pool_N: Tensor | None, example_N: Tensor | None) -> Tensor:
        assert example_N is not None
        # Ids may be anything. The first place of each among the sorted ones is below N, and needs no host.
        key_N = _first_places(example_N)
        if pool_N is not None:
            key_N = _first_places(key_N * len(self.pools) + pool_N)
        return count_choices(expert_NK, self._num_experts, key_N, len(key_N))[key_N]

    def remember(self, counts_PE: Tensor) -> None:
        """A pool that had no tokens keeps its earlier counts."""
        if self.previous_counts is not None:
            counts_PE = counts_PE.to(self.previous_counts)
            self.previous_counts.copy_(torch.where(counts_PE.any(dim=1, keepdim=True), counts_PE, self.previous_counts))


class OrthogonalityLoss(nn.Module):
    """ERNIE 4.5's loss keeps a router's rows apart. It is the mean squared entry of ŴŴᵀ − I, over the pairs of
    unit-length rows that share a pool and a group."""

    belongs_to_no_task = True

    def __init__(self, num_experts: int, pools: Pools, groups: int) -> None:
        super().__init__()
        self._is_pair_EE = torch.zeros(num_experts, num_experts, dtype=torch.bool, device="cpu")
        for members in pools.members:
            for group in torch.tensor(members, device="cpu").chunk(groups):
                self._is_pair_EE[group[:, None], group] = True

    def forward(self, weight_EH: Tensor) -> Tensor:
        is_pair_EE = self._is_pair_EE.to(weight_EH.device, non_blocking=True)
        with full_precision(weight_EH.device):
            unit_EH = F.normalize(weight_EH.to(torch.promote_types(weight_EH.dtype, torch.float32)), dim=1)
            error_EE = unit_EH @ unit_EH.T - torch.eye(len(unit_EH), device=unit_EH.device)
            return (error_EE.square() * is_pair_EE).sum() / is_pair_EE.sum()


def _first_places(key_N: Tensor) -> Tensor:
    return torch.searchsorted(key_N.sort().values, key_N.contiguous())
