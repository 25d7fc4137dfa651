"""Arranges all ranks as two grids, and names their axes.

In one, a row holds every expert once, and a column holds copies of the same experts. In the other, a row computes one
microbatch together, and a column holds the same slices of the dense weights.
"""

from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from polymoe.errors import UserError
from polymoe.ranks.collectives import Ranks


def check_axis(size: int, world_size: int, place: str) -> None:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise UserError(f"{place}: found {size!r}. Give a number of ranks, from 1 up.")
    if world_size % size:
        fix = f"Choose from {divisors(world_size)}" if world_size > 1 else "Set it to 1"
        raise UserError(
            f"{place}: found {size}, which does not divide the number of ranks, {world_size}. {fix}, or start a "
            f"multiple of {size} ranks."
        )


def divisors(total: int) -> str:
    return ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)


class Mesh:
    """Each axis is a `Ranks`. `experts` and `tensor` are this rank's rows, `replicas` and `data` are their columns, and
    `world` has all ranks.

    A row is made of neighbouring ranks, so that tokens take the fastest links. Making a mesh is collective.
    """

    def __init__(
        self, experts: int = 1, tensor: int = 1, device_type: str = "cpu", timeout: timedelta | None = None
    ) -> None:
        self.world, self._device_type, self._timeout = Ranks.world(), device_type, timeout
        check_axis(experts, self.world.size, "parallelize: experts")
        check_axis(tensor, self.world.size, "parallelize: tensor")
        self.experts, self.replicas = self._row_and_column(experts)
        self.tensor, self.data = self._row_and_column(tensor)

    def device_mesh(self, ranks: Ranks) -> DeviceMesh:
        return DeviceMesh.from_group(ranks.group, self._device_type)

    @cached_property
    def experts_by_replicas(self) -> DeviceMesh:
        return self._named(experts=self.experts, replicas=self.replicas)

    @cached_property
    def tensor_by_data(self) -> DeviceMesh:
        return self._named(tensor=self.tensor, data=self.data)

    def _grid(self, width: int) -> torch.Tensor:
        return torch.arange(self.world.size, device="cpu").view(-1, width)

    def _row_and_column(self, width: int) -> tuple[Ranks, Ranks]:
        if width == 1:
            return Ranks(), self.world
        row, column = (
            Ranks(dist.new_subgroups_by_enumeration(grid.tolist(), self._timeout)[0])
            for grid in (self._grid(width), self._grid(width).T)
        )
        return row, column

    def _named(self, **axes: Ranks) -> DeviceMesh:
        """The row comes first, since a weight is split over it first and only then sharded."""
        row, column = axes.values()
        # As lists, since torch 2.11 takes the strides of a transposed tensor for the order of the dimensions.
        ranks = self._grid(row.size).T.tolist()
        return DeviceMesh.from_group([row.group, column.group], self._device_type, ranks, mesh_dim_names=tuple(axes))
