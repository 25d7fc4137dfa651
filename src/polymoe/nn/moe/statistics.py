"""Turns a layer's calls into sums that add up over microbatches and ranks, and these into its loss and statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from polymoe.nn.load_balancing import count_choices, load_balancing_loss, shares, weigh_gradient
from polymoe.nn.moe.gating import TINY, Router, full_precision
from polymoe.nn.moe.labels import wide_float
from polymoe.nn.moe.layer import LayerCall, MoE
from polymoe.nn.moe.options import Options


class RoutingSums(NamedTuple):
    """Each sum is over the real tokens of a pool."""

    counts_PE: Tensor  # choices, before any are dropped
    probabilities_PE: Tensor
    kept_PK: Tensor
    tokens_P1: Tensor
    dropped_P1: Tensor  # tokens that lost all their choices
    entropy_P1: Tensor
    balance_P1: Tensor
    z_P1: Tensor
    orthogonality_P1: Tensor

    def pack(self) -> Tensor:
        return torch.cat(self, dim=1).detach().to(wide_float(self.counts_PE.device))

    @staticmethod
    def unpack(packed: Tensor, layer: MoE) -> "RoutingSums":
        return RoutingSums(*packed.view(len(layer.pools), -1).split(_widths(layer), dim=1))


def _widths(layer: MoE) -> list[int]:
    wide = [layer.options.num_experts, layer.options.num_experts, layer.options.top_k]
    return wide + [1] * (len(RoutingSums._fields) - len(wide))


def no_sums(layer: MoE, device: torch.device) -> Tensor:
    """Returns the packed sums of a layer that has not run."""
    return torch.zeros(len(layer.pools), sum(_widths(layer)), dtype=wide_float(device), device=device)


def sum_routing(layer: MoE, call: LayerCall, weight_N: Tensor | None = None) -> RoutingSums:
    """The sums of the losses are differentiable."""
    logits_NE, _, expert_NK, scores_NE = call.routed
    with full_precision(scores_NE.device):
        holds_PN = layer.pools.holds_PN(call.pool_N, call.is_real_N).to(scores_NE.dtype)
        expert_NK, tokens_P1 = expert_NK.masked_fill(~call.is_real_N[:, None], -1), holds_PN.sum(dim=1, keepdim=True)
        counts_PE = count_choices(expert_NK, scores_NE.shape[1], call.pool_N, len(layer.pools)).to(scores_NE.dtype)

        def total(value_N: Tensor) -> Tensor:
            return (holds_PN * value_N).sum(dim=1, keepdim=True)

        probabilities_NE = scores_NE
        if not _sums_to_one(layer):
            probabilities_NE = scores_NE / (scores_NE.sum(dim=1, keepdim=True) + TINY)
        fixed_NE, is_kept_NK = probabilities_NE.detach(), call.kept_NK >= 0
        balance_N = layer.balance(probabilities_NE, expert_NK, counts_PE, call.pool_N, call.example_N)
        return RoutingSums(
            counts_PE=counts_PE,
            probabilities_PE=holds_PN @ fixed_NE,
            kept_PK=holds_PN @ is_kept_NK.to(holds_PN.dtype),
            tokens_P1=tokens_P1,
            dropped_P1=total(~is_kept_NK.any(dim=1)),
            entropy_P1=total(-(fixed_NE * fixed_NE.clamp(min=TINY).log()).sum(dim=1)),
            balance_P1=total(weigh_gradient(balance_N, weight_N)),
            z_P1=total(weigh_gradient(logits_NE.logsumexp(dim=1).square(), weight_N)),
            # Counted once for each token, so that it too adds up to one whole over a step.
            orthogonality_P1=tokens_P1 * (0 if call.orthogonality is None else call.orthogonality),
        )


def _sums_to_one(layer: MoE) -> bool:
    return type(layer.router) is Router and layer.options.scores == "softmax" and not layer.options.one_per_group


def weighted_loss(options: Options, sums: RoutingSums) -> Tensor:
    """The result is summed over tokens. A loss that is off stays out of the graph."""
    terms = (
        (options.balance_coefficient, sums.balance_P1),
        (options.z_coefficient, sums.z_P1),
        (options.orthogonality_coefficient, sums.orthogonality_P1),
    )
    return sum((weight * term.sum() for weight, term in terms if weight), start=sums.tokens_P1.new_zeros(()))


def statistics(layer: MoE, sums: RoutingSums) -> dict[str, float]:
    """Describes all tokens, and then each pool under its suffix. The sums must be on the CPU."""
    if layer.options.balance_scope == "step":
        # The gradient had to use the shares of the step before. What is logged uses this step's.
        size_P1 = layer.pools.is_open_PE(torch.device("cpu")).sum(dim=1, keepdim=True)
        sums = sums._replace(balance_P1=load_balancing_loss(shares(sums.counts_PE), sums.probabilities_PE, size_P1))
    result = _describe(layer, sums)
    if layer.pools.restricts:
        for name, is_pool_P in zip(layer.pools.names, torch.eye(len(layer.pools), device="cpu"), strict=True):
            of_pool = RoutingSums(*(torch.where(is_pool_P[:, None] > 0, part, 0) for part in sums))
            result |= {f"{key}/{name}": value for key, value in _describe(layer, of_pool).items()}
    if layer.orthogonality is not None and result["tokens"]:
        result["orthogonality_loss"] = sums.orthogonality_P1.sum().item() / result["tokens"]
    return result


def _describe(layer: MoE, sums: RoutingSums) -> dict[str, float]:
    tokens = sums.tokens_P1.sum().item()
    if not tokens:
        return {"tokens": 0.0}
    totals = {
        "balance_loss": sums.balance_P1,
        "z_loss": sums.z_P1,
        "entropy": sums.entropy_P1,
        "experts_per_token": sums.kept_PK,
        "dropped": sums.dropped_P1,
    }
    totals |= {f"kept_{choice + 1}": kept_P for choice, kept_P in enumerate(sums.kept_PK.T)}
    load_E = sums.counts_PE.sum(dim=0) / layer.pools.even_load(sums.counts_PE.sum(dim=1))
    means = {key: total.sum().item() / tokens for key, total in totals.items()}
    return {"tokens": tokens, **means, "imbalance": load_E.nan_to_num(0).max().item()}
