"""The weights of an experts call, as two projections."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class LoraFactors(NamedTuple):
    """Adds `scale * b @ a` to each expert's weight. `a` is [E, rank, in] and `b` is [E, out, rank]."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Projection(NamedTuple):
    name: str
    weight: Tensor  # [E, out, in], with any strides
    bias: Tensor | None
    lora: LoraFactors | None


# Autograd and custom operators take flat lists of tensors, in this order.
WEIGHT_NAMES = tuple(name + part for name in ("gate_up", "down") for part in ("", "_bias", "_lora_a", "_lora_b"))


def flatten(up: Projection, down: Projection) -> tuple[list[Tensor | None], list[float]]:
    tensors: list[Tensor | None] = []
    scales = []
    for _, weight, bias, lora in (up, down):
        a, b, scale = (None, None, 1.0) if lora is None else lora
        tensors += [weight, bias, a, b]
        scales.append(float(scale))
    return tensors, scales


def unflatten(tensors: Sequence[Tensor | None], scales: Sequence[float]) -> tuple[Projection, Projection]:
    def projection(name: str, parts: Sequence[Tensor | None], scale: float) -> Projection:
        weight, bias, a, b = parts
        assert weight is not None
        return Projection(name, weight, bias, None if a is None or b is None else LoraFactors(a, b, scale))

    return projection("gate_up", tensors[:4], scales[0]), projection("down", tensors[4:], scales[1])
