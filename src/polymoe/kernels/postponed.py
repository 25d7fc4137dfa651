"""A sink that keeps the factors of weight gradients, to multiply them out when there is time for it."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor

from polymoe.kernels import cpu, devices, grouped, triton_backend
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
        pending, self._factors = self._factors, []
        written: set[str] = set()
        for factors in pending:
            out, is_first = outs[factors.weight], factors.weight not in written
            written.add(factors.weight)
            if isinstance(factors, LazyFactors) or _is_grouped(factors, out):
                _multiply_on_device(factors, out, is_first)
            else:
                _multiply_by_expert(factors, out, is_first)
        for name in outs.keys() - written:
            outs[name].zero_()


def _is_grouped(factors: GradientFactors, out: Tensor) -> bool:
    is_native = devices.has_grouped_products(out.device, factors.left.dtype)
    return is_native and len(factors.ends) == len(out) and grouped.can_take(len(factors.left), factors.left.dtype, out)


def _multiply_by_expert(factors: GradientFactors, out: Tensor, is_first: bool) -> None:
    fills = is_first and len(factors.ends) == len(out)
    if is_first and not fills:
        out.zero_()
    spans = [slice(*rows) for rows in pairwise([0, *factors.ends[:, -1].tolist()])]
    experts = zip(spans, out[factors.first_expert :], strict=False)
    cpu.multiply([(factors.left[rows].T, factors.right[rows].T, own) for rows, own in experts], add=not fills)


def _multiply_on_device(factors: GradientFactors, out: Tensor, is_first: bool) -> None:
    product = out if is_first else torch.empty_like(out)
    if isinstance(factors, LazyFactors):
        triton_backend.multiply_out(factors, product)
    else:
        grouped.outer_by_expert(factors.left, factors.right, factors.ends[:, -1].int(), product)
    if product is not out:
        out += product
