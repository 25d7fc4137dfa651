"""Ways to pick K of a token's M candidates, given a merit for each. Groups are equal runs of candidates."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from polymoe.nn.moe.options import Options


def selection_for(options: Options) -> Callable[[Tensor], Tensor]:
    if options.one_per_group:
        return partial(best_of_each_group, groups=options.top_k)
    if options.groups and options.top_groups:
        return partial(best_of_best_groups, k=options.top_k, groups=options.groups, top_groups=options.top_groups)
    return partial(best, k=options.top_k)


def best(merit_NM: Tensor, k: int) -> Tensor:
    return merit_NM.topk(k, dim=-1).indices


def best_of_each_group(merit_NM: Tensor, groups: int) -> Tensor:
    """As in ERNIE 4.5."""
    size = merit_NM.shape[1] // groups
    first_G = torch.arange(groups, device=merit_NM.device) * size
    return merit_NM.unflatten(1, (groups, size)).argmax(dim=-1) + first_G


def best_of_best_groups(merit_NM: Tensor, k: int, groups: int, top_groups: int) -> Tensor:
    """As in DeepSeek-V3: a group's merit is the sum of its two best."""
    size = merit_NM.shape[1] // groups
    grouped = merit_NM.unflatten(1, (groups, size))
    merit_NG = grouped.topk(min(2, size), dim=-1).values.sum(dim=-1)
    is_out_NG = torch.ones_like(merit_NG, dtype=torch.bool).scatter(1, best(merit_NG, top_groups), False)
    return best(grouped.masked_fill(is_out_NG[..., None], -torch.inf).flatten(1), k)
