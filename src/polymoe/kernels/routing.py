"""Sorts (token, choice) pairs into rows by (expert, group), without leaving the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    choice_R: Tensor  # each row's place in the flattened [N, K]; skipped choices come last
    ends_EG: Tensor  # where the rows of each (expert, group) stop

    def row_of_choice(self) -> Tensor:
        row_R = torch.arange(len(self.choice_R), device=self.choice_R.device)
        return torch.empty_like(row_R).scatter_(0, self.choice_R, row_R)


def sort_rows(expert_NK: Tensor, num_experts: int, group_N: Tensor | None, num_groups: int) -> Routing:
    num_keys = num_experts * num_groups
    # Ids below and above the range all become `num_experts`, which sorts last.
    key_NK = expert_NK.long().clamp(-1, num_experts).int().remainder_(num_experts + 1) * num_groups
    if group_N is not None:
        key_NK = torch.where(group_N[:, None] < 0, num_keys, key_NK + group_N[:, None].int())
    key_R, choice_R = key_NK.flatten().sort(stable=True)
    ends = torch.searchsorted(key_R, torch.arange(num_keys, device=key_R.device, dtype=key_R.dtype), right=True)
    return Routing(choice_R, ends.view(num_experts, num_groups))
