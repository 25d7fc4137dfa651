"""Sorts (token, choice) pairs into rows by (expert, group), without leaving the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    choice_R: Tensor  # each row's place in the flattened [N, K]; skipped choices come last
    ends_EG: Tensor  # where the rows of each (expert, group) stop


def sort_rows(expert_NK: Tensor, num_experts: int, group_N: Tensor | None, num_groups: int) -> Routing:
    key_NK = expert_NK.long()
    skipped_NK = (key_NK < 0) | (key_NK >= num_experts)
    key_NK = key_NK * num_groups
    if group_N is not None:
        key_NK = key_NK + group_N[:, None]
        skipped_NK = skipped_NK | (group_N[:, None] < 0)
    num_keys = num_experts * num_groups
    key_R, choice_R = key_NK.masked_fill(skipped_NK, num_keys).flatten().int().sort(stable=True)
    ends = torch.searchsorted(key_R, torch.arange(num_keys, device=key_R.device, dtype=key_R.dtype), right=True)
    return Routing(choice_R, ends.view(num_experts, num_groups))
