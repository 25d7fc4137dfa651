"""Sums each half's gradient over the ranks, as it must be before any inner product.

Every piece of a unit, such as one expert's matrix, is sent to one rank. Each rank is then left with disjoint pieces,
whose Gram matrices add.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from polymoe.monitor.sums import Parcel, Sums
from polymoe.parallel.ranks import Ranks

# A rank sends at most twice this many values at a time, and receives as many.
_ROUND_VALUES = 1 << 23
_WHAT = "the monitor's gradients"

_Addressed = tuple[int, Parcel]  # with the number of its piece


def pool(ranks: Ranks, units: Sequence[Sums], num_halves: int, device: torch.device) -> None:
    """Every rank gives its own sums for the same units."""
    pieces = [(sums, piece, size) for sums in units for piece, size in enumerate(sums.piece_sizes())]
    limit, ones = max(_ROUND_VALUES // ranks.size, 1), [1] * ranks.size

    def parcels(number: int) -> Iterator[_Addressed]:
        sums, piece, _ = pieces[number]
        return ((number, parcel) for parcel in sums.give_away(piece, limit))

    owned = _deal([size for _, _, size in pieces], ranks.size)
    owned[ranks.rank] = []
    queues = [chain.from_iterable(map(parcels, numbers)) for numbers in owned]
    while True:
        messages = [_pack(queue, limit, device) for queue in queues]
        sent = [sum(map(len, message)) for message in messages]
        sizes_P3 = torch.tensor([(len(m[0]), size, any(sent)) for m, size in zip(messages, sent, strict=True)])
        header_sizes, received, are_sending = ranks.exchange(sizes_P3.to(device), ones, ones, _WHAT).wait().T.tolist()
        if not any(are_sending):
            return
        arrived = ranks.exchange(torch.cat(list(chain(*messages)))[:, None], sent, received, _WHAT).wait()
        for message, header_size in zip(arrived.flatten().split(received), header_sizes, strict=True):
            for number, parcel in _unpack(message, header_size, num_halves):
                sums, piece, _ = pieces[number]
                sums.take(piece, parcel)


def _deal(sizes: Sequence[int], num_ranks: int) -> list[list[int]]:
    """Each piece goes to the rank that has the least so far."""
    loads, owned = [(0, rank) for rank in range(num_ranks)], [list[int]() for _ in range(num_ranks)]
    for number, size in enumerate(sizes):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        owned[rank].append(number)
    return owned


def _pack(queue: Iterator[_Addressed], limit: int, device: torch.device) -> list[Tensor]:
    """The parts of one message, in fp32. The first has the bits of the integers that describe the others."""
    header, values, size = list[int](), list[Tensor](), 0
    for number, (kind, start, counts_G, values_V) in queue:
        header += [number, len(values_V), kind, start, *counts_G]
        values.append(values_V.to(device))
        if (size := size + len(values_V)) >= limit:
            break
    return [torch.tensor(header, dtype=torch.int32, device=device).view(torch.float32), *values]


def _unpack(message: Tensor, header_size: int, num_halves: int) -> Iterator[_Addressed]:
    headers = message[:header_size].view(torch.int32).view(-1, 4 + num_halves).tolist()
    parts = message[header_size:].split([size for _, size, *_ in headers])
    for (number, _, kind, start, *counts_G), values_V in zip(headers, parts, strict=True):
        yield number, Parcel(kind, start, counts_G, values_V)
