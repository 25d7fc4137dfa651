"""ERNIE 4.5's loss that keeps a router's rows apart."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.nn.moe.pools import Pools
from polymoe.nn.moe.router import full_precision


class Orthogonality(nn.Module):
    """The mean squared entry of ŴŴᵀ − I, over the pairs of unit-length rows that share a pool and a group."""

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
