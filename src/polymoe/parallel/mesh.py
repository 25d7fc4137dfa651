"""Arranges all ranks as a grid: each row holds every expert once, and each column holds copies of the same experts."""

from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from polymoe.errors import UserError
from polymoe.ranks.collectives import Ranks


def check_expert_ranks(experts: int, world_size: int, place: str) -> None:
    if not isinstance(experts, int) or experts < 1 or world_size % experts:
        divisors = ", ".join(str(size) for size in range(1, world_size + 1) if world_size % size == 0)
        raise UserError(
            f"{place}: found {experts!r}, which does not divide the number of ranks, {world_size}. Choose from "
            f"{divisors}, or start another number of ranks."
        )


class Mesh:
    """Each axis is a `Ranks`: `experts` is this rank's row, `replicas` is its column, and `world` is the whole grid.

    Neighbouring ranks share the experts, so that tokens take the fastest links. Making a mesh is collective.
    """

    def __init__(self, experts: int = 1, device_type: str = "cpu", timeout: timedelta | None = None) -> None:
        self.world, self._device_type = Ranks.world(), device_type
        check_expert_ranks(experts, self.world.size, "parallelize: experts")
        self._grid = torch.arange(self.world.size, device="cpu").view(-1, experts)
        self.experts, self.replicas = Ranks(), self.world
        if experts > 1:
            self.experts, self.replicas = (
                Ranks(dist.new_subgroups_by_enumeration(grid.tolist(), timeout)[0])
                for grid in (self._grid, self._grid.T)
            )

    def device_mesh(self, ranks: Ranks) -> DeviceMesh:
        return DeviceMesh.from_group(ranks.group, self._device_type)

    @cached_property
    def experts_by_replicas(self) -> DeviceMesh:
        """The axes have this order, since a weight is split into experts first and only then sharded."""
        groups, names = [self.experts.group, self.replicas.group], ("experts", "replicas")
        # As lists, since torch 2.11 takes the strides of a transposed tensor for the order of the dimensions.
        return DeviceMesh.from_group(groups, self._device_type, self._grid.T.tolist(), mesh_dim_names=names)
