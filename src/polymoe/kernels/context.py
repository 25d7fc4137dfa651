"""What travels with the tokens of one experts call: their groups, and who receives the weight gradients."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class GradientFactors:
    """A weight's gradient for consecutive experts, before it is multiplied out.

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
    """Sees weight gradients, and may take them over. Different experts' calls may come from several threads."""

    def wants(self, weight: str) -> bool:
        """Whether to receive this weight's factors. It may be a frozen one."""

    def receive(self, factors: GradientFactors, out: Tensor | None) -> bool:
        """Returns whether it has filled `out`, [experts, rows, columns], with what autograd is to get instead of the
        usual gradient. `out` is None for a frozen weight, and on the reference backend, which only shows its factors.

        The factors may be kept but not changed. Experts without rows may be left out; their gradient is zero.
        """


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
