"""Shifts the mixture toward the tasks whose gradients help all tasks most (R&B, arXiv 2505.00358)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import softmax

from polymoe.evidence.sums import Array


def with_floor(shares_T: Array, floor: float) -> Array:
    """Raises the smallest to the floor, at the others' expense. Zeros stay: those tasks are out of training."""
    is_low_T, is_in_T = np.zeros(len(shares_T), bool), shares_T > 0
    while (is_free_T := is_in_T & ~is_low_T).any():
        result_T = np.where(is_low_T, floor, shares_T * (1 - floor * is_low_T.sum()) / shares_T[is_free_T].sum())
        if not (is_newly_low_T := is_free_T & (result_T < floor)).any():
            return result_T
        is_low_T |= is_newly_low_T
    return is_in_T / is_in_T.sum()


class AdaptiveShares:
    """Each update moves the running Gram matrix G toward the new one, and the shares toward softmax(λ·Gp/‖Gp‖), both
    by `rate`. p is even over the tasks, as they are in `eval/loss`."""

    def __init__(self, weights_T: Array, rate: float, sharpness: float) -> None:
        self._rate, self._sharpness, self.shares_T = rate, sharpness, weights_T / weights_T.sum()
        self._sums_TT, self._counts_TT = np.zeros((2, len(weights_T), len(weights_T)))

    def update(self, gram_TT: Array, is_in_T: Array) -> None:
        """`gram_TT` is of the tasks' mean losses. A task that is out, or has yet to be measured, keeps its share."""
        is_known_TT = np.isfinite(gram_TT)
        for average_TT, new_TT in ((self._sums_TT, gram_TT), (self._counts_TT, is_known_TT)):
            average_TT[is_known_TT] += self._rate * (new_TT - average_TT)[is_known_TT]
        moves_T = is_in_T & (self._counts_TT.diagonal() > 0)
        running_TT = self._sums_TT / np.where(self._counts_TT > 0, self._counts_TT, np.inf)
        use_P = running_TT[moves_T][:, moves_T].sum(axis=1)
        if (norm := np.linalg.norm(use_P)) > 0:
            goal_P = softmax(self._sharpness * use_P / norm) * self.shares_T[moves_T].sum()
            self.shares_T[moves_T] += self._rate * (goal_P - self.shares_T[moves_T])
            self.shares_T = self.shares_T.clip(min=np.finfo(float).tiny)  # zero would take a task out

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self.shares_T.tolist(), "sums": self._sums_TT.tolist(), "counts": self._counts_TT.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shares_T, self._sums_TT, self._counts_TT = (np.array(state[key]) for key in ("shares", "sums", "counts"))
