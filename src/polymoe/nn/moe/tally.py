"""From a layer's decisions to its auxiliary loss and to sums, which add up over microbatches and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from polymoe.nn.load_balancing import weigh_gradient
from polymoe.nn.moe.layer import MoE
from polymoe.nn.moe.pools import wide_float
from polymoe.nn.moe.recording import Run
from polymoe.nn.moe.router import TINY, Router, full_precision


class Sums(NamedTuple):
    """Over the real tokens of each pool."""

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
    def unpack(packed: Tensor, layer: MoE) -> "Sums":
        return Sums(*packed.view(len(layer.pools), -1).split(_widths(layer), dim=1))


def _widths(layer: MoE) -> list[int]:
    wide = [layer.options.num_experts, layer.options.num_experts, layer.options.top_k]
    return wide + [1] * (len(Sums._fields) - len(wide))


def no_sums(layer: MoE, device: torch.device) -> Tensor:
    """Packed sums of a layer that has not run."""
    return torch.zeros(len(layer.pools), sum(_widths(layer)), dtype=wide_float(device), device=device)


def tally(layer: MoE, run: Run, weight_N: Tensor | None = None) -> Sums:
    """The sums of the losses are differentiable."""
    logits_NE, _, expert_NK, scores_NE = run.choices
    with full_precision(scores_NE.device):
        holds_PN = layer.pools.holds_PN(run.pool_N, run.is_real_N).to(scores_NE.dtype)
        ones_NK = ((expert_NK >= 0) & run.is_real_N[:, None]).to(scores_NE.dtype)
        chosen_NE = torch.zeros_like(scores_NE).scatter_add_(1, expert_NK.clamp(min=0), ones_NK)
        counts_PE, tokens_P1 = holds_PN @ chosen_NE, holds_PN.sum(dim=1, keepdim=True)

        def total(value_N: Tensor) -> Tensor:
            return (holds_PN * value_N).sum(dim=1, keepdim=True)

        probabilities_NE = scores_NE
        if not _sums_to_one(layer):
            probabilities_NE = scores_NE / (scores_NE.sum(dim=1, keepdim=True) + TINY)
        fixed_NE, is_kept_NK = probabilities_NE.detach(), run.kept_NK >= 0
        return Sums(
            counts_PE=counts_PE,
            probabilities_PE=holds_PN @ fixed_NE,
            kept_PK=holds_PN @ is_kept_NK.to(holds_PN.dtype),
            tokens_P1=tokens_P1,
            dropped_P1=total(~is_kept_NK.any(dim=1)),
            entropy_P1=total(-(fixed_NE * fixed_NE.clamp(min=TINY).log()).sum(dim=1)),
            balance_P1=total(weigh_gradient(layer.balance(run, probabilities_NE, chosen_NE, counts_PE), weight_N)),
            z_P1=total(weigh_gradient(logits_NE.logsumexp(dim=1).square(), weight_N)),
            # Counted once for each token, so that it too adds up to one whole over a step.
            orthogonality_P1=tokens_P1 * (0 if run.orthogonality is None else run.orthogonality),
        )


def _sums_to_one(layer: MoE) -> bool:
    return type(layer.router) is Router and layer.options.scores == "softmax" and not layer.options.one_per_group


def weighted_loss(layer: MoE, sums: Sums) -> Tensor:
    """Summed over tokens. A loss that is off stays out of the graph."""
    options = layer.options
    terms = (
        (options.balance_coefficient, sums.balance_P1),
        (options.z_coefficient, sums.z_P1),
        (options.orthogonality_coefficient, sums.orthogonality_P1),
    )
    return sum((weight * term.sum() for weight, term in terms if weight), start=sums.tokens_P1.new_zeros(()))
