"""The built-in router, from logits to each token's choices, and the capacity that limits any router's choices."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.moe.labels import Pools
from polymoe.nn.moe.options import Options

# Chosen scores may all have underflowed.
TINY = 1e-20
# Keeps a product such as 1.1 * 50, which comes out a hair above 55, from being rounded up to 56.
_ROUNDING = 1 - 1e-12


class RouterOutput(NamedTuple):
    """The first three fields are in the order of transformers' routers."""

    logits_NE: Tensor  # minus infinity for experts outside the token's pool
    weight_NK: Tensor
    expert_NK: Tensor
    scores_NE: Tensor


class Router(nn.Module):
    correction_bias: Tensor | None

    def __init__(self, options: Options, pools: Pools) -> None:
        super().__init__()
        self.options, self.pools = options, pools
        self.weight = nn.Parameter(torch.empty(options.num_experts, options.hidden_size))
        bias = torch.empty(options.num_experts, dtype=torch.float32) if options.correction_bias else None
        self.register_buffer("correction_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.options.hidden_size**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.correction_bias is not None:
            nn.init.zeros_(self.correction_bias)

    def forward(self, x_NH: Tensor, pool_N: Tensor | None = None) -> RouterOutput:
        dtype = torch.promote_types(x_NH.dtype, torch.float32)
        with full_precision(x_NH.device):
            logits_NE = F.linear(x_NH.to(dtype), self.weight.to(dtype))
            if pool_N is not None:
                return self._choose_in_pools(logits_NE, pool_N)
            return RouterOutput(logits_NE, *self._choose(logits_NE, self.correction_bias))

    def _choose(self, logits_NM: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The offset sways the selection, but not the weights."""
        scores_NM = self._scores(logits_NM)
        chosen_NK = self._select(scores_NM.detach() if offset is None else scores_NM.detach() + offset)
        weight_NK = scores_NM.gather(1, chosen_NK)
        if self.options.normalizes:
            weight_NK = weight_NK / (weight_NK.sum(dim=-1, keepdim=True) + TINY)
        return weight_NK * self.options.scale, chosen_NK, scores_NM

    def _select(self, merit_NM: Tensor) -> Tensor:
        """Picks K of a token's M candidates, given a merit for each. Groups are equal runs of candidates."""
        options = self.options
        size = merit_NM.shape[1] // options.num_groups
        if options.one_per_group:  # as in ERNIE 4.5
            first_G = torch.arange(options.num_groups, device=merit_NM.device) * size
            return merit_NM.unflatten(1, (options.num_groups, size)).argmax(dim=-1) + first_G
        if options.top_groups:  # as in DeepSeek-V3, a group's merit is the sum of its two best
            grouped = merit_NM.unflatten(1, (options.num_groups, size))
            merit_NG = grouped.topk(2, dim=-1).values.sum(dim=-1)
            best_groups = merit_NG.topk(options.top_groups, dim=-1).indices
            is_out_NG = torch.ones_like(merit_NG, dtype=torch.bool).scatter(1, best_groups, False)
            merit_NM = grouped.masked_fill(is_out_NG[..., None], -torch.inf).flatten(1)
        return merit_NM.topk(options.top_k, dim=-1).indices

    def _scores(self, logits_NM: Tensor) -> Tensor:
        if self.options.scores == "sigmoid":
            return logits_NM.sigmoid()
        if self.options.one_per_group:
            return logits_NM.unflatten(1, (self.options.top_k, -1)).softmax(dim=-1).flatten(1)
        return logits_NM.softmax(dim=-1)

    def _choose_in_pools(self, logits_NE: Tensor, pool_N: Tensor) -> RouterOutput:
        """Gathers each token's pool of experts, so that it is routed as if there were no others."""
        member_NM = self.pools.member_PM(pool_N.device)[pool_N]
        is_filler_NM, member_NM = member_NM < 0, member_NM.clamp(min=0)
        bias_E = logits_NE.new_zeros(logits_NE.shape[1]) if self.correction_bias is None else self.correction_bias
        weight_NK, place_NK, scores_NM = self._choose(
            logits_NE.gather(1, member_NM).masked_fill(is_filler_NM, -torch.inf),
            bias_E[member_NM].masked_fill(is_filler_NM, -torch.inf),
        )
        scores_NE = torch.zeros_like(logits_NE).scatter_add(1, member_NM, scores_NM)
        logits_NE = logits_NE.masked_fill(~self.pools.is_open_PE(pool_N.device)[pool_N], -torch.inf)
        return RouterOutput(logits_NE, weight_NK, member_NM.gather(1, place_NK), scores_NE)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting the model moves the correction bias, but does not round it."""
        bias = self.correction_bias
        super()._apply(fn, recurse)
        if bias is not None and self.correction_bias is not None and self.correction_bias.dtype != torch.float32:
            self.correction_bias = bias.to(self.correction_bias.device, torch.float32)
        return self


def read_router_output(output: Any, num_tokens: int, options: Options) -> RouterOutput:
    """Checks what a router returned. If it gave no scores, they are the softmax of its logits."""
    if isinstance(output, RouterOutput):
        return output
    parts = list(output) if isinstance(output, tuple | list) else [output]
    by_expert, by_choice = [num_tokens, options.num_experts], [num_tokens, options.top_k]
    shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    expected = [by_expert, by_choice, by_choice]
    if shapes not in (expected, [*expected, by_expert]) or parts[2].is_floating_point():
        raise UserError(
            f"MoE: the router returned {shapes}. Return logits {by_expert}, weights {by_choice}, "
            f"integer expert ids {by_choice} and optionally scores {by_expert}, in this order."
        )
    dtype = torch.promote_types(parts[0].dtype, torch.float32)
    scores_NE = parts[3].to(dtype) if len(parts) == 4 else parts[0].softmax(dim=-1, dtype=dtype)
    expert_NK = parts[2].long().masked_fill((parts[2] < 0) | (parts[2] >= options.num_experts), -1)
    return RouterOutput(parts[0].to(dtype), parts[1], expert_NK, scores_NE)


def count_slots(even_load_E: Tensor, factor: float) -> Tensor:
    return (even_load_E * factor * _ROUNDING).ceil().long()


def drop_overflow(expert_NK: Tensor, slots_E: Tensor, priority_N: Tensor | None) -> Tensor:
    """Replaces by -1 the choices that find no slot (GShard, arXiv 2006.16668). First choices queue before second ones,
    and among them tokens queue by descending priority (V-MoE, arXiv 2106.05974), then by position."""
    if priority_N is not None:
        order_N = priority_N.argsort(descending=True, stable=True)
        return torch.empty_like(expert_NK).index_copy(0, order_N, drop_overflow(expert_NK[order_N], slots_E, None))
    expert_R, choice_R = expert_NK.T.flatten().int().sort(stable=True)
    first_E = torch.searchsorted(expert_R, torch.arange(len(slots_E), dtype=expert_R.dtype, device=expert_R.device))
    fits_R = torch.arange(len(expert_R), device=expert_R.device) < (first_E + slots_E)[expert_R]
    fits_NK = torch.empty_like(fits_R).scatter(0, choice_R, fits_R).view(expert_NK.T.shape).T
    return expert_NK.masked_fill(~fits_NK, -1)


def full_precision(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)
