"""Gathers and reduce-scatters rows in chunks, one for each rank, with a product on each chunk.

A chunk is an all-to-all of its own, to the rank that is so many places further on. So one chunk's product runs while
the others are in flight, and the same holds for their gradients, in reverse.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from polymoe.parallel.exchange.all_to_all import AllToAll, Transfer, in_backward
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.ranks.collectives import InFlight, Ranks


def _as_it_is(rows: Tensor) -> Tensor:
    return rows


class Collectives:
    def __init__(self, ranks: Ranks, overlap: Overlap, name: str) -> None:
        self._ranks, self._pause, self._what = ranks, overlap.pairing.pause, f"the other tensor ranks in {name}"

    def gather(self, own_MI: Tensor, product: Callable[[Tensor], Any] = _as_it_is) -> list[Any]:
        """Returns the product of each rank's rows, by rank."""
        rank, size, shifts = self._ranks.rank, self._ranks.size, self._shifts()
        handles = in_backward([shift.start(own_MI) for shift in shifts.values()], self._pause)
        results = {rank: product(own_MI)}
        self._pause()
        for (places, shift), handle in zip(shifts.items(), handles, strict=True):
            results[(rank - places) % size] = product(*shift.wait(handle))
        return [results[other] for other in range(size)]

    def reduce_scatter(
        self, x_NI: Tensor, product: Callable[[Tensor], Tensor] = _as_it_is, differentiate: bool = False
    ) -> Tensor:
        """Returns this rank's rows of the sum of all ranks' products. N is a multiple of the ranks."""
        rank, size, shifts = self._ranks.rank, self._ranks.size, self._shifts()
        chunks = x_NI.chunk(size)
        handles = [
            shift.start(product(chunks[(rank + places) % size]), differentiate=differentiate)
            for places, shift in shifts.items()
        ]
        total_MO = product(chunks[rank])
        waiting = in_backward(handles, self._pause)
        self._pause()
        for shift, handle in zip(shifts.values(), waiting, strict=True):
            total_MO = total_MO + shift.wait(handle)[0]
        return total_MO

    def compare(self, values_V: Tensor) -> list[list[int]]:
        """Returns each rank's integers."""
        ones = [1] * self._ranks.size
        return self._ranks.exchange(values_V.expand(len(ones), -1), ones, ones, self._what).wait().tolist()

    def _shifts(self) -> dict[int, AllToAll]:
        return {
            places: AllToAll(Transfer(partial(self._shift, places), partial(self._shift, -places)))
            for places in range(1, self._ranks.size)
        }

    def _shift(self, places: int, rows: Tensor) -> InFlight:
        rank, size = self._ranks.rank, self._ranks.size
        sent, received = [0] * size, [0] * size
        sent[(rank + places) % size] = received[(rank - places) % size] = len(rows)
        return self._ranks.exchange(rows, sent, received, self._what)
