"""Tasks that do worse weigh more, and more so as the temperature falls (ScaleZero, arXiv 2509.07945)."""

import torch
from torch import Tensor

from polymoe.balance.method import BalanceMethod, Situation


class ByScore(BalanceMethod):
    """softmax(−score / τ), scaled to a mean of 1. τ goes from the first temperature at step 1 to the second at
    `steps`, and stays there."""

    uses_gradients = False

    def __init__(self, steps: int, temperature: tuple[float, float], anneal: str) -> None:
        self._steps, (self._first, self._last), self._is_linear = steps, temperature, anneal == "linear"

    def temperature(self, step: int) -> float:
        progress = min((step - 1) / max(self._steps - 1, 1), 1)
        if self._is_linear:
            return self._first + progress * (self._last - self._first)
        return self._first * (self._last / self._first) ** progress

    def weights(self, situation: Situation) -> Tensor:
        is_known_P, weights_P = situation.scores.isfinite(), torch.ones_like(situation.scores)
        known = situation.scores[is_known_P]
        weights_P[is_known_P] = len(known) * (-known / self.temperature(situation.step)).softmax(dim=0)
        return weights_P
