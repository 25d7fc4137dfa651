"""A sink that keeps the factors of weight gradients, to multiply them out when there is time for it."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor

from polymoe.kernels import cpu, grouped, triton_backend
from polymoe.kernels.arguments import GradientFactors
from polymoe.kernels.triton_backend import LazyFactors


class PostponedGradients:
    """It may serve several calls of the kernel on the same weights, whose gradients it adds."""

    def __init__(self, weights: set[str]) -> None:
        self._weights = weights
        self._factors: list[GradientFactors] = []

    def wants(self, weight: str) -> bool:
        return weight in self._weights

    def receive(self, factors: GradientFactors) -> None:
        self._factors.append(factors)

    def multiply(self, outs: Mapping[str, Tensor]) -> None:
        """Fills each weight's [experts, out, in], and lets go of the factors."""
        by_expert: dict[int, list[cpu.Outer]] = defaultdict(list)
        all_at_once = []
        for factors in self._factors:
            if isinstance(factors, LazyFactors) or (len(factors.ends) > 1 and not factors.ends.is_cpu):
                all_at_once.append(factors)
                continue
            for expert, rows in enumerate(pairwise([0, *factors.ends[:, -1].tolist()]), start=factors.first_expert):
                by_expert[expert].append((factors.weight, factors.left[slice(*rows)], factors.right[slice(*rows)]))
        self._factors = []
        written = set()
        if by_expert or not all_at_once:
            cpu.sum_outers(by_expert, outs)
            written = set(outs)
        for factors in all_at_once:
            out = outs[factors.weight]
            product = torch.empty_like(out) if factors.weight in written else out
            if isinstance(factors, LazyFactors):
                triton_backend.multiply_out(factors, product)
            else:
                grouped.outer_by_expert(factors.left, factors.right, factors.ends[:, -1].int(), product)
            if product is not out:
                out += product
            written.add(factors.weight)
