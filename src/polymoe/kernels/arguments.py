"""What an experts call takes besides its tokens: the weights, and a row context with groups and a gradient sink."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from polymoe.kernels.packed import Weight


def weight_names(projection: str) -> tuple[str, ...]:
    return tuple(projection + part for part in ("", "_bias", "_lora_a", "_lora_b"))


# Autograd and custom operators take flat lists of tensors, in this order.
WEIGHT_NAMES = weight_names("gate_up") + weight_names("down")


class LoraFactors(NamedTuple):
    """Adds `scale * b @ a` to each expert's weight. `a` is [E, rank, in] and `b` is [E, out, rank]."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Projection(NamedTuple):
    name: str
    weight: Weight  # [E, out, in], with any strides
    bias: Tensor | None
    lora: LoraFactors | None


def flatten(up: Projection, down: Projection) -> tuple[list[Weight | None], list[float]]:
    tensors: list[Weight | None] = []
    scales = []
    for _, weight, bias, lora in (up, down):
        a, b, scale = (None, None, 1.0) if lora is None else lora
        tensors += [weight, bias, a, b]
        scales.append(float(scale))
    return tensors, scales


def unflatten(tensors: Sequence[Weight | None], scales: Sequence[float]) -> tuple[Projection, Projection]:
    def projection(name: str, parts: Sequence[Weight | None], scale: float) -> Projection:
        weight, (bias, a, b) = parts[0], (part if isinstance(part, Tensor) else None for part in parts[1:])
        assert weight is not None
        return Projection(name, weight, bias, None if a is None or b is None else LoraFactors(a, b, scale))

    return projection("gate_up", tensors[:4], scales[0]), projection("down", tensors[4:], scales[1])


@dataclass(frozen=True)
class GradientFactors:
    """Holds a weight's gradient for consecutive experts, before it is multiplied out.

    Rows are sorted by (expert, group). With `rows` those of one expert and group, which stop at
    `ends[expert - first_expert, group]`, that group's gradient is `left[rows].T @ right[rows]`. Rows past the last
    end hold garbage. A bias has a `right` of one column.
    """

    weight: str  # "gate_up" or "down", or one of them with "_bias", "_lora_a" or "_lora_b"
    first_expert: int
    left: Tensor
    right: Tensor
    ends: Tensor


class GradientSink(Protocol):
    """A sink sees the weight gradients."""

    def wants(self, weight: str) -> bool:
        """Tells whether to receive this weight's factors. It may be a frozen one."""

    def receive(self, factors: GradientFactors) -> None:
        """The factors may be kept but not changed. Experts without rows may be left out; their gradient is zero."""


@dataclass(frozen=True)
class RowContext:
    """`groups` has an id below `num_groups` for each token. A negative id is padding, whose output is zero.

    `max_rows` bounds the choices that are not skipped, so that the others take no memory. With `sink_only`, autograd
    gets no gradient for the weights.
    """

    groups: Tensor | None = None
    num_groups: int = 1
    sink: GradientSink | None = None
    max_rows: int | None = None
    sink_only: bool = False
