"""Rows that the kernels gather as they load them, and gradient factors made of such rows."""

from functools import cached_property
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.arguments import GradientFactors


class Rows(NamedTuple):
    """Stands for `values[index_R]`, or `values` itself. The values of a row are adjacent in memory."""

    values: Tensor
    index_R: Tensor | None = None

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def num_rows(self) -> int:
        return len(self.values if self.index_R is None else self.index_R)

    def columns(self, span: slice) -> "Rows":
        return Rows(self.values[:, span], self.index_R)

    def gathered(self) -> Tensor:
        return self.values if self.index_R is None else self.values.index_select(0, self.index_R)


class LazyFactors(GradientFactors):
    """Any sink can read `left` and `right`. The kernels read `sides`, which spares them a copy for every choice."""

    def __init__(self, weight: str, first_expert: int, left: Rows | Tensor, right: Rows | Tensor, ends: Tensor) -> None:
        vars(self).update(weight=weight, first_expert=first_expert, ends=ends)  # the fields are frozen
        self.sides = tuple(side if isinstance(side, Rows) else Rows(side.contiguous()) for side in (left, right))

    @cached_property
    def left(self) -> Tensor:
        return self.sides[0].gathered()

    @cached_property
    def right(self) -> Tensor:
        return self.sides[1].gathered()

    @cached_property
    def bounds(self) -> Tensor:
        """In this [E, G + 1], an expert's group g has the rows from column g up to column g + 1."""
        num_groups = self.ends.shape[1]
        return F.pad(self.ends.flatten(), (1, 0)).unfold(0, num_groups + 1, num_groups)
