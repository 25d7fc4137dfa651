"""Weights from the Gram matrix, as TorchJD computes them.

PCGrad is arXiv 2001.06782, MGDA 1810.04650, CAGrad 2110.14048 and UPGrad 2406.16232. IMTL-G is from Liu et al.,
"Towards Impartial Multi-task Learning" (ICLR 2021).
"""

from typing import Any

import torch
from torch import Tensor

from polymoe.balance.method import BalanceMethod, Situation
from polymoe.errors import require

_WEIGHTINGS = {
    "pcgrad": ("PCGradWeighting", []),
    "mgda": ("MGDAWeighting", []),
    "cagrad": ("CAGradWeighting", ["cvxpy", "clarabel"]),
    "upgrad": ("UPGradWeighting", ["qpsolvers", "quadprog"]),
    "imtl": ("IMTLGWeighting", []),
}
NAMES = tuple(_WEIGHTINGS)
# What fp32 leaves of an eigenvalue of zero, in a matrix of cosines.
_ROUNDING = 2e-6


class Surgery(BalanceMethod):
    def __init__(self, name: str, place: str, **options: Any) -> None:
        kind, solvers = _WEIGHTINGS[name]
        for package in ("torchjd", *solvers):
            require(package, "balance", place)
        from torchjd import aggregation, linalg

        if name == "upgrad":
            options = {"projector": linalg.QuadprogProjector(**options)}
        self._weighting = getattr(aggregation, kind)(**options)
        self._is_mean, self._inverts = name != "pcgrad", name == "imtl"

    def weights(self, situation: Situation) -> Tensor:
        gram_PP = situation.gram
        assert gram_PP is not None
        if len(gram_PP) == 1:  # CAGrad would stretch a lone gradient
            return torch.ones(1)
        if self._inverts:
            gram_PP = _without_rounding(gram_PP)
        # PCGrad draws from the global generator, on which the ranks differ and dropout depends.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.set_state(situation.generator.get_state())
            # No method depends on the scale, but TorchJD takes a trace below 1e-4 for zero, as a single expert has.
            weights_P = self._weighting(gram_PP / gram_PP.trace())
            situation.generator.set_state(torch.get_rng_state())
        return weights_P * len(gram_PP) if self._is_mean else weights_P


def _without_rounding(gram_PP: Tensor) -> Tensor:
    """Tasks with few tokens on an expert can have parallel gradients. An inverse must see that the rank is lower."""
    norm_P1 = gram_PP.diagonal().sqrt()[:, None]
    values_P, vectors_PP = torch.linalg.eigh(gram_PP / norm_P1 / norm_P1.T)
    root_PR = (norm_P1 * vectors_PP * values_P.clamp(min=0).sqrt())[:, values_P > _ROUNDING]
    return root_PR @ root_PR.T
