"""A step's sums as numbers to log."""

import torch

from polymoe.nn.moe.balance import shares
from polymoe.nn.moe.layer import MoE
from polymoe.nn.moe.tally import Sums


def statistics(layer: MoE, sums: Sums) -> dict[str, float]:
    """Of all tokens, then of each pool under its own suffix. The sums are on the CPU."""
    if layer.options.balance_scope == "step":
        # The gradient had to use the shares of the step before. What is logged uses the step's own.
        size_P1 = layer.pools.is_open_PE(torch.device("cpu")).sum(dim=1, keepdim=True)
        own_P1 = size_P1 * (shares(sums.counts_PE) * sums.probabilities_PE).sum(dim=1, keepdim=True)
        sums = sums._replace(balance_P1=own_P1)
    result = _describe(layer, sums)
    if layer.pools.restricts:
        for name, is_own_P in zip(layer.pools.names, torch.eye(len(layer.pools), device="cpu"), strict=True):
            own = Sums(*(torch.where(is_own_P[:, None] > 0, part, 0) for part in sums))
            result |= {f"{key}/{name}": value for key, value in _describe(layer, own).items()}
    if layer.orthogonality is not None and result["tokens"]:
        result["orthogonality_loss"] = sums.orthogonality_P1.sum().item() / result["tokens"]
    return result


def _describe(layer: MoE, sums: Sums) -> dict[str, float]:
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
