"""Keeps what the tasks' common prefix adds to the evidence and the routing of their own tokens."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from polymoe.evidence.routing import RoutingWindows
from polymoe.evidence.sums import Array, Evidence, in_section, section

# The cells of `PrefixSums.evidence`, which are parts of the gradient on all MoE layers together.
WHOLE, PREFIX, OWN = range(3)


class PrefixSums:
    def __init__(self, num_tasks: int, num_experts: int) -> None:
        self.evidence, self.windows = Evidence(3, num_tasks), RoutingWindows(num_experts)
        # Of all steps, measured or not.
        self._tokens_T, self._examples_T = np.zeros((2, num_tasks), np.int64)

    def add_step(self, counts_E: Array, tokens_T: Array, examples_T: Array) -> None:
        self.windows.add(counts_E)
        self._tokens_T += tokens_T
        self._examples_T += examples_T

    def add_gradients(self, step: int, gram_2G2G: Array, examples_T2: Array, weight_T: ArrayLike) -> None:
        """The Gram matrix is between the halves' own tokens, at index 0, and their prefixes, at index 1."""
        parts_CGG = np.stack([gram_2G2G.sum(axis=(0, 2)), gram_2G2G[1, :, 1], gram_2G2G[0, :, 0]])
        self.evidence.add(step, parts_CGG, examples_T2, weight_T)

    def mean_tokens(self) -> Array:
        return self._tokens_T / self._examples_T.clip(min=1)

    def share(self) -> Array:
        """Returns ⟨p, g⟩ / ⟨g, g⟩ for each task, from the de-biased squares of g = p + o, p and o."""
        evidence = self.evidence
        if not evidence.num_steps:
            return np.full(len(self._tokens_T), np.nan)
        products_BCP = evidence.products_BCP[: evidence.num_blocks] * evidence.damping()[:, None]
        squares_CT = products_BCP.sum(axis=0)[:, evidence.first_P == evidence.second_P]
        whole_T = np.where(squares_CT[WHOLE] > 0, squares_CT[WHOLE], np.nan)
        return ((whole_T + squares_CT[PREFIX] - squares_CT[OWN]) / (2 * whole_T)).clip(0, 1)

    def arrays(self) -> dict[str, Array]:
        return {
            "tokens": self._tokens_T,
            "examples": self._examples_T,
            **in_section("evidence", self.evidence.arrays()),
            **in_section("routing", self.windows.arrays()),
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        self._tokens_T[...], self._examples_T[...] = saved["tokens"], saved["examples"]
        self.evidence.restore(section("evidence", saved))
        self.windows.restore(section("routing", saved))
