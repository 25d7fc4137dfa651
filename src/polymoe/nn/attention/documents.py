"""Which tokens each token of a microbatch sees, and how that divides attention's work into tiles or sequences.

The positions say it all: a token sees itself, and for each lower position the latest token of its row that has it. So
a 0 starts a document, and a fall to p starts one that shares its first p tokens with the document before. A row is thus
a forest in depth-first order, and a token is seen by all that follow it up to its `reach`.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymoe.kernels.devices import to_device
from polymoe.nn.attention.sequences import FlashCall, Sequences, Sizes, in_calls, length


class Tile(NamedTuple):
    """Neighbouring queries, and the tokens before them that any of them sees. Indices count through all rows."""

    queries: slice
    earlier: tuple[slice, ...]
    is_triangle: bool  # one whole document without a window, which needs no mask

    @property
    def keys(self) -> tuple[slice, ...]:
        return *self.earlier, self.queries


class _Branch(NamedTuple):
    """A run of rising positions."""

    start: int
    stop: int
    prefix: tuple[slice, ...]


class Documents:
    """It is made once for a microbatch from positions [rows, width] on the host, so no layer waits for a device."""

    def __init__(self, position_ids: Tensor) -> None:
        width, position_N = position_ids.shape[1], np.asarray(position_ids).ravel()
        is_start_N = np.diff(position_N, prepend=0) != 1
        is_start_N[::width] = True
        starts = np.flatnonzero(is_start_N).tolist()
        reach_N = np.full(len(position_N), len(position_N))
        self._branches: list[_Branch] = []
        path: tuple[slice, ...] = ()
        for start, stop in zip(starts, [*starts[1:], len(position_N)], strict=True):
            prefix, left = _split(path, int(position_N[start]) if start % width else 0)
            for span in left:
                reach_N[span] = start
            self._branches.append(_Branch(start, stop, prefix))
            path = *prefix, slice(start, stop)
        self._table_3N = torch.from_numpy(np.stack([np.arange(len(reach_N)), position_N, reach_N]).astype(np.int32))
        self._tiles: dict[tuple[int, int, int | None, bool], list[Tile]] = {}
        self._calls: dict[torch.device, list[FlashCall]] = {}

    @cached_property
    def sequences(self) -> list[Sequences]:
        return in_calls([(*prefix, slice(start, stop)) for start, stop, prefix in self._branches])

    def flash_calls(self, device: torch.device) -> list[FlashCall]:
        if device not in self._calls:
            self._calls[device] = [
                FlashCall(own.queries, own.sizes, to_device(own.table(own.sizes), device)) for own in self.sequences
            ]
        return self._calls[device]

    def tiles(self, joined: int, cut: int, window: int | None, triangles: bool) -> list[Tile]:
        """Short branches share a tile of up to `joined` queries, and long ones are cut into tiles of `cut`. With
        `triangles`, a document that needs no mask stays whole."""
        if (key := (joined, cut, window, triangles)) not in self._tiles:
            self._tiles[key] = self._make_tiles(*key)
        return self._tiles[key]

    def _make_tiles(self, joined: int, cut: int, window: int | None, triangles: bool) -> list[Tile]:
        tiles: list[Tile] = []
        may_join = False
        for start, stop, prefix in self._branches:
            # What a branch sees before a tile, the tile's first query sees too, unless a window hides it from that one.
            if tiles and stop - tiles[-1].queries.start <= joined and (may_join or not prefix):
                tiles[-1] = Tile(slice(tiles[-1].queries.start, stop), tiles[-1].earlier, False)
            elif triangles and not prefix and (window is None or stop - start <= window):
                tiles.append(Tile(slice(start, stop), (), True))
                may_join = True
            else:
                for first in range(start, stop, cut):
                    earlier = (*prefix, slice(start, first)) if first > start else prefix
                    may_join = window is None or length(earlier) <= max(window, joined)
                    seen = earlier if may_join or window is None else _split(earlier, length(earlier) - window)[1]
                    tiles.append(Tile(slice(first, min(first + cut, stop)), seen, False))
        return tiles

    def mask(self, tile: Tile, window: int | None, device: torch.device) -> Tensor:
        """Returns [queries, keys], true where a query sees a key."""
        table_3N = self._table_3N = to_device(self._table_3N, device)  # only the first call copies
        index_Q1, position_Q1, _ = table_3N[:, tile.queries, None]
        index_K, position_K, reach_K = torch.cat([table_3N[:, span] for span in tile.keys], dim=1)
        sees_QK = (index_K <= index_Q1) & (index_Q1 < reach_K)
        return sees_QK if window is None else sees_QK & (position_K > position_Q1 - window)


class FixedDocuments(Documents):
    """Its table keeps its size and its place on the device, as a CUDA graph needs, while its values change."""

    def __init__(self, first: Sequences, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self._call = sizes, FlashCall(first.queries, sizes, to_device(first.table(sizes), device))

    def load(self, sequences: Sequences) -> None:
        self._call.table.copy_(to_device(sequences.table(self.sizes), self._call.table.device))

    def flash_calls(self, device: torch.device) -> list[FlashCall]:
        return [self._call]

    def tiles(self, joined: int, cut: int, window: int | None, triangles: bool) -> list[Tile]:
        raise RuntimeError("tiles differ from one microbatch to the next")


def _split(path: tuple[slice, ...], count: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Returns the first `count` tokens of a path, and the rest."""
    for place, span in enumerate(path):
        if (middle := span.start + count) < span.stop:
            head = (slice(span.start, middle),) if count else ()
            return (*path[:place], *head), (slice(middle, span.stop), *path[place + 1 :])
        count -= span.stop - span.start
    return path, ()
