"""A limit on each expert's tokens (GShard, arXiv 2006.16668), with batch priority (V-MoE, arXiv 2106.05974)."""

import torch
from torch import Tensor

# Keeps a product such as 1.1 * 50, which comes out a hair above 55, from being rounded up to 56.
_ROUNDING = 1 - 1e-12


def count_slots(even_load_E: Tensor, factor: float) -> Tensor:
    return (even_load_E * factor * _ROUNDING).ceil().long()


def drop_overflow(expert_NK: Tensor, slots_E: Tensor, priority_N: Tensor | None) -> Tensor:
    """Replaces by -1 the choices that find no slot. First choices queue before second ones, and among them tokens
    queue by descending priority, then by position."""
    if priority_N is not None:
        order_N = priority_N.argsort(descending=True, stable=True)
        return torch.empty_like(expert_NK).index_copy(0, order_N, drop_overflow(expert_NK[order_N], slots_E, None))
    expert_R, choice_R = expert_NK.T.flatten().int().sort(stable=True)
    first_E = torch.searchsorted(expert_R, torch.arange(len(slots_E), dtype=expert_R.dtype, device=expert_R.device))
    fits_R = torch.arange(len(expert_R), device=expert_R.device) < (first_E + slots_E)[expert_R]
    fits_NK = torch.empty_like(fits_R).scatter(0, choice_R, fits_R).view(expert_NK.T.shape).T
    return expert_NK.masked_fill(~fits_NK, -1)
