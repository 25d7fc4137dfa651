"""A step's examples to microbatches with as little padding as possible."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from polymoe.data.encode import DEFAULT_WIDTH
from polymoe.data.mixture import Sample

IGNORE = -100

_Row = list[Sample]

# Long examples share a microbatch only with those that have this share of the longest one's length.
_LEAST_FILL = 0.75


@dataclass(frozen=True, eq=False)
class Batch:
    """Tensors are int64 [rows, width]. Positions restart with each document, and with the trailing padding."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    # Already shifted: the token that each position must predict, or IGNORE.
    labels: torch.Tensor
    # Both -1 on padding.
    task_ids: torch.Tensor
    example_ids: torch.Tensor
    num_tokens: int
    num_targets: int

    @classmethod
    def filler(cls) -> Self:
        """This batch is only padding, for a rank that has run out but must take part in the others' passes."""
        input_ids, labels, task_ids = (torch.full((1, 2), padding) for padding in (0, IGNORE, -1))
        return cls(input_ids, torch.arange(2)[None], labels, task_ids, task_ids, num_tokens=0, num_targets=0)

    def to(self, device: torch.device | str) -> Self:
        """A GPU gets it through pinned memory, so that the host goes on while the copy runs."""
        is_gpu = torch.device(device).type == "cuda"
        tensors = {
            name: (value.pin_memory() if is_gpu and value.is_cpu else value).to(device, non_blocking=is_gpu)
            for name, value in vars(self).items()
            if isinstance(value, torch.Tensor)
        }
        return replace(self, **tensors)  # type: ignore[arg-type]


def microbatches(samples: Sequence[Sample], *, seq_len: int | None, microbatch_tokens: int, pack: bool) -> list[Batch]:
    """Each holds at most `microbatch_tokens` positions, unless one example alone is longer.

    Attention's cost grows with the square of a row's width, so examples that exceed the usual width are kept apart.
    """
    width, ordered = seq_len or DEFAULT_WIDTH, _longest_first(samples)
    num_long = sum(len(sample.example) > width for sample in ordered)
    long, short = ordered[:num_long], ordered[num_long:]
    rows = _fewest_rows(short, min(width, microbatch_tokens)) if pack else [[sample] for sample in short]
    rows.sort(key=_length, reverse=True)

    batches, start = [collate(group) for group in _of_similar_length(long, microbatch_tokens)], 0
    while start < len(rows):
        group = rows[start : start + max(microbatch_tokens // _length(rows[start]), 1)]
        batches.append(collate(_levelled(group) if pack else group))
        start += len(group)
    return batches


def deal(samples: Sequence[Sample], rank: int, ranks: int) -> list[Sample]:
    """Returns a rank's part of the examples. All parts have about the same number of tokens."""
    if ranks == 1:
        return list(samples)
    loads, mine = [(0, other) for other in range(ranks)], []
    for sample in _longest_first(samples):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + len(sample.example), taker))
        mine += [sample] if taker == rank else []
    return mine


def collate(rows: Sequence[Sequence[Sample]]) -> Batch:
    lengths = [_length(row) for row in rows]
    shape = len(rows), max(lengths)
    input_ids, position_ids, labels, task_ids, example_ids = (
        np.full(shape, padding, np.int64) for padding in (0, 0, IGNORE, -1, -1)
    )
    for index, row in enumerate(rows):
        end = 0
        for sample in row:
            example = sample.example
            start, end = end, end + len(example)
            input_ids[index, start:end] = example.tokens
            position_ids[index, start:end] = np.arange(len(example))
            labels[index, start : end - 1] = np.where(example.is_target[1:], example.labels[1:], IGNORE)
            task_ids[index, start:end] = sample.task
            example_ids[index, start:end] = sample.example_id
        position_ids[index, end:] = np.arange(shape[1] - end)
    return Batch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        labels=torch.from_numpy(labels),
        task_ids=torch.from_numpy(task_ids),
        example_ids=torch.from_numpy(example_ids),
        num_tokens=sum(lengths),
        num_targets=int((labels != IGNORE).sum()),
    )


def _of_similar_length(longest_first: Sequence[Sample], microbatch_tokens: int) -> list[list[_Row]]:
    """These microbatches have one example in each row."""
    groups: list[list[_Row]] = []
    width = 0
    for sample in longest_first:
        length = len(sample.example)
        if not groups or (len(groups[-1]) + 1) * width > microbatch_tokens or length < _LEAST_FILL * width:
            groups.append([])
            width = length
        groups[-1].append([sample])
    return groups


def _fewest_rows(longest_first: Sequence[Sample], width: int) -> list[_Row]:
    """Best fit often spills a few examples into one more row, which then costs a whole microbatch."""
    rows = _best_fit(longest_first, width)
    if (len(rows) - 1) * width < _length(longest_first):
        return rows
    return min(rows, _fullest_fit(longest_first, width), key=len)


def _fullest_fit(longest_first: Sequence[Sample], width: int) -> list[_Row]:
    """Starts each row with the longest example left, and completes it with the subset that fills it best."""
    by_length: dict[int, list[Sample]] = {}
    for sample in longest_first:
        by_length.setdefault(len(sample.example), []).append(sample)

    def take(length: int) -> Sample:
        return by_length[length].pop() if len(by_length[length]) > 1 else by_length.pop(length)[0]

    rows = []
    while by_length:
        row = [take(next(iter(by_length)))]
        room = max(width - _length(row), 0)
        # No more of a length than could fit, so a row's work is bounded by `width`, not by the number of examples.
        lengths = (length for length, left in by_length.items() for _ in range(min(len(left), room // length)))
        rows.append(row + [take(length) for length in _best_subset(lengths, room)])
    return rows


def _best_subset(lengths: Iterable[int], room: int) -> list[int]:
    """Returns those of `lengths` with the greatest sum up to `room`, favouring the earlier ones."""
    sums, tried = 1, []  # Bit n of `sums` says that some of the lengths tried add up to n.
    for length in lengths:
        tried.append((length, sums))
        sums = (sums | sums << length) & ((2 << room) - 1)
        if sums >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, sums_without in reversed(tried):
        if not sums_without >> total & 1:
            chosen.append(length)
            total -= length
    return chosen


def _best_fit(longest_first: Sequence[Sample], width: int) -> list[_Row]:
    """Puts each example in the fullest row that has room for it."""
    rows: list[_Row] = []
    rows_by_room: dict[int, list[_Row]] = {}
    rooms: list[int] = []  # The keys of rows_by_room in order: at most `width` of them, however many rows there are.
    for sample in longest_first:
        length = len(sample.example)
        index = bisect_left(rooms, length)
        if index == len(rooms):
            room = width
            rows.append(row := [])
        else:
            room = rooms[index]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[index]
        row.append(sample)
        if (room := room - length) > 0:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    return rows


def _levelled(rows: list[_Row]) -> list[_Row]:
    """Repacks into the narrowest rows that hold the same examples, so that a half-empty last row is not padded."""
    samples = _longest_first([sample for row in rows for sample in row])
    count = len(rows)
    low, high = max(len(samples[0].example), -(-_length(samples) // count)), _length(rows[0])
    while low < high:
        width = (low + high) // 2
        if len(narrower := _best_fit(samples, width)) <= count:
            rows, high = narrower, width
        else:
            low = width + 1
    return rows


def _longest_first(samples: Sequence[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: -len(sample.example))


def _length(row: Sequence[Sample]) -> int:
    return sum(len(sample.example) for sample in row)
