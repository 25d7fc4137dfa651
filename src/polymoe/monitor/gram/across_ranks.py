"""Sums a step's gradients and counts over the ranks, which must come before any inner product.

Every piece of a unit is sent to one rank. That is one expert's matrix on a CPU, and all experts' on other devices.
Each rank is then left with disjoint pieces, whose Gram matrices add.
"""

import heapq
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.evidence.sums import Array
from polymoe.kernels.devices import to_device
from polymoe.ranks.collectives import Ranks

# A rank sends at most twice this many values at a time, and receives as many.
_ROUND_VALUES = 1 << 23
_WHAT = "the monitor's gradients"

BLOCK, PRODUCT, ROWS = range(3)


class GradientChunk(NamedTuple):
    """A chunk is part of a gradient, on its way to another rank."""

    kind: int
    start: int  # where a block begins
    counts_G: Sequence[int]  # each half's rows in a product; whether it is in a block
    values_V: Tensor
    form: int = 0  # off the CPU: the limit by which a block was cut, or the number of a product's dtype


_NumberedChunk = tuple[int, GradientChunk]  # with the number of its piece


def as_blocks(sums_GV: Tensor, start: int, limit: int) -> Iterator[GradientChunk]:
    """Leaves out the halves that have no gradient here, such as those of other ranks' tasks."""
    is_present_G = sums_GV.any(dim=1).bool().tolist()
    if halves := [half for half, is_present in enumerate(is_present_G) if is_present]:
        width = max(limit // len(halves), 1)
        for first in range(0, sums_GV.shape[1], width):
            yield GradientChunk(BLOCK, start + first, is_present_G, sums_GV[halves, first : first + width].flatten())


def add_block(sums_GV: Tensor, block: GradientChunk) -> None:
    halves = [half for half, is_present in enumerate(block.counts_G) if is_present]
    values = block.values_V.view(len(halves), -1).to(sums_GV.device)
    sums_GV[halves, block.start : block.start + values.shape[1]] += values


class _Pieces(Protocol):
    """The sums of a unit, exact or sketched, are sent through this interface."""

    def piece_sizes(self) -> list[int]:
        """Counts the values in each piece of one half's gradient. The pieces' Gram matrices add up to their cells'."""

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        """Yields a piece in chunks of about `limit` values at most. The piece is zero afterwards."""

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        """Adds a chunk from another rank."""


def reduce_pieces(ranks: Ranks, units: Sequence[_Pieces], num_halves: int, device: torch.device) -> None:
    """Moves all ranks' parts of each piece to one rank. Every rank gives its sums for the same units."""
    pieces = [(sums, piece, size) for sums in units for piece, size in enumerate(sums.piece_sizes())]
    limit, ones = max(_ROUND_VALUES // ranks.size, 1), [1] * ranks.size

    def chunks(number: int) -> Iterator[_NumberedChunk]:
        sums, piece, _ = pieces[number]
        return ((number, chunk) for chunk in sums.pop_chunks(piece, limit))

    assigned = _assign_pieces([size for _, _, size in pieces], ranks.size)
    assigned[ranks.rank] = []
    queues = [chain.from_iterable(map(chunks, numbers)) for numbers in assigned]
    while True:
        messages = [_pack(queue, limit, device) for queue in queues]
        sent = [sum(map(len, message)) for message in messages]
        sizes_P3 = torch.tensor([(len(m[0]), size, any(sent)) for m, size in zip(messages, sent, strict=True)])
        header_sizes, received, are_sending = (
            ranks.exchange(to_device(sizes_P3, device), ones, ones, _WHAT).wait().T.tolist()
        )
        if not any(are_sending):
            return
        arrived = ranks.exchange(torch.cat(list(chain(*messages)))[:, None], sent, received, _WHAT).wait()
        for message, header_size in zip(arrived.flatten().split(received), header_sizes, strict=True):
            for number, chunk in _unpack(message, header_size, num_halves):
                sums, piece, _ = pieces[number]
                sums.add_chunk(piece, chunk)


def _assign_pieces(sizes: Sequence[int], num_ranks: int) -> list[list[int]]:
    """Each piece goes to the rank that has the least so far."""
    loads, assigned = [(0, rank) for rank in range(num_ranks)], [list[int]() for _ in range(num_ranks)]
    for number, size in enumerate(sizes):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        assigned[rank].append(number)
    return assigned


def _pack(queue: Iterator[_NumberedChunk], limit: int, device: torch.device) -> list[Tensor]:
    """Returns the parts of one message, in fp32. The first has the bits of the integers that describe the others."""
    header, values, size = list[int](), list[Tensor](), 0
    for number, (kind, start, counts_G, values_V, form) in queue:
        header += [number, len(values_V), kind, start, form, *counts_G]
        values.append(values_V.to(device))
        if (size := size + len(values_V)) >= limit:
            break
    return [to_device(torch.tensor(header, dtype=torch.int32), device).view(torch.float32), *values]


def _unpack(message: Tensor, header_size: int, num_halves: int) -> Iterator[_NumberedChunk]:
    headers = message[:header_size].view(torch.int32).view(-1, 5 + num_halves).tolist()
    parts = message[header_size:].split([size for _, size, *_ in headers])
    for (number, _, kind, start, form, *counts_G), values_V in zip(headers, parts, strict=True):
        yield number, GradientChunk(kind, start, counts_G, values_V, form)


class StepCounts(NamedTuple):
    examples_T2: Array
    counts_T2E: Array
    prefix_counts_E: Array
    prefix_tokens_T: Array
    weight_T: Array  # an example's factor in the loss
    shares_samples: bool  # between tasks, as in `record_losses`
    has_refusal: bool

    def sum_over(self, world: Ranks, settings: Mapping[str, object], tensor_ranks: int) -> "StepCounts":
        """Returns the counts of all ranks together. Their `settings` must be equal. Tensor ranks have counted the same
        examples, but each only its own tokens' choices."""
        examples_T, checksum_P = self.examples_T2.sum(axis=1), np.zeros(world.size)
        checksum_P[world.rank] = zlib.crc32(repr(settings).encode())
        weight_T = np.where(examples_T > 0, self.weight_T, 0) * examples_T
        integers = self.examples_T2, self.counts_T2E, self.prefix_counts_E, self.prefix_tokens_T
        parts = [*integers, weight_T, [self.shares_samples, self.has_refusal], checksum_P]
        message = torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.float64))  # exact for any count
        totals = world.sum(message, "the monitor's counts").split([np.size(part) for part in parts])
        *sums, weight_T, (shares_samples, has_refusal), checksum_P = (part.numpy() for part in totals)
        if (checksum_P != checksum_P[0]).any():
            require_same(world, settings)
        examples_T2, counts_T2E, prefix_counts_E, prefix_tokens_T = (
            total.astype(np.int64).reshape(own.shape) for total, own in zip(sums, integers, strict=True)
        )
        return StepCounts(
            examples_T2 // tensor_ranks,
            counts_T2E,
            prefix_counts_E,
            prefix_tokens_T // tensor_ranks,
            weight_T / examples_T2.sum(axis=1).clip(min=1),
            bool(shares_samples),
            bool(has_refusal),
        )


def require_same(world: Ranks, settings: Mapping[str, object]) -> None:
    first, *others = world.gather(settings, "the monitor's settings")
    for rank, other in enumerate(others, start=1):
        for key in (key for key in first if repr(first[key]) != repr(other[key])):
            raise UserError(
                f"Monitor: found {key}={first[key]!r:.200} on rank 0, but {other[key]!r:.200} on rank {rank}. Make, "
                "restore and finish the monitor in the same way on every rank."
            )
