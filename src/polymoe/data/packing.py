"""A step's examples to microbatches: with as little padding as possible, or on an accelerator with few shapes."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

from polymoe.data.batch import Batch, collate, collate_tree
from polymoe.data.encode import DEFAULT_WIDTH
from polymoe.data.mixture import Sample
from polymoe.data.prefixes import SharingKey, computed_tokens, cut, cut_evenly, grow

_Row = list[Sample]

# Unpacked, long examples share a microbatch only with those that have this share of the longest one's length.
_LEAST_FILL = 0.75
# A further microbatch is taken to cost as much as this share of a full one's tokens.
_OVERHEAD = 0.125


def microbatches(
    samples: Sequence[Sample], *, microbatch_tokens: int, pack: bool, share: SharingKey | None = None
) -> list[Batch]:
    """Each computes at most `microbatch_tokens` positions, unless one example alone is longer.

    A packed microbatch is one row without padding, whose examples may `share` prefixes. Any other has a row for each.
    """
    if not pack:
        return [collate(rows) for rows in _of_similar_length(_longest_first(samples), microbatch_tokens)]
    rows = fewest_rows(samples, microbatch_tokens)
    if share is None:
        return [collate([row]) for row in rows]
    # Keeping neighbours together shares the most, but where there is little to share, it only fills the rows worse.
    choices = [grow(row, share) for row in rows], cut(grow(samples, share), microbatch_tokens)
    trees = min(
        choices, key=lambda trees: sum(map(computed_tokens, trees)) + _OVERHEAD * microbatch_tokens * len(trees)
    )
    return [collate_tree(tree) for tree in trees]


def standard_width(width: int, is_packed: bool = True) -> int:
    """Rounds up to one of a few sizes, since an accelerator's kernels may be tuned or compiled for each shape.

    There are 11 packed sizes up to 4,096. Above that, and for the rows of an unpacked microbatch above 128, rounding
    adds less than an eighth.
    """
    least = 16 if not is_packed else 128 if width <= 256 else 256 if width <= 1024 else 512
    step = max(least, 2 ** (width - 1).bit_length() // 16)
    return -(-width // step) * step


def in_standard_width(batch: Batch, microbatch_tokens: int, is_packed: bool, widest: float = math.inf) -> Batch:
    """Padding takes no batch past `microbatch_tokens` or a row past `widest`, unless it was past that already."""
    rows, width = batch.input_ids.shape
    limits = [int(limit) for limit in (microbatch_tokens // rows, widest) if width <= limit < math.inf]
    return batch.padded(min([standard_width(width, is_packed), *limits]))


def deal(samples: Sequence[Sample], rank: int, ranks: int, share: SharingKey | None = None) -> list[Sample]:
    """Returns a rank's part of the examples. All parts compute about the same number of tokens."""
    if ranks == 1:
        return list(samples)
    loads, parts = [(0, other) for other in range(ranks)], [list[Sample]() for _ in range(ranks)]
    for sample in _longest_first(samples):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + len(sample.example), taker))
        parts[taker].append(sample)
    if share is not None:
        neighbours = cut_evenly(grow(samples, share), ranks)
        if max(map(computed_tokens, neighbours)) < max(computed_tokens(grow(part, share)) for part in parts):
            return [branch.sample for branch in neighbours[rank]]
    return parts[rank]


def _of_similar_length(longest_first: Sequence[Sample], microbatch_tokens: int) -> list[list[_Row]]:
    """These microbatches have one example in each row."""
    groups: list[list[_Row]] = []
    width = 0
    for sample in longest_first:
        length = len(sample.example)
        is_wasteful = width > DEFAULT_WIDTH and length < _LEAST_FILL * width
        if not groups or (len(groups[-1]) + 1) * width > microbatch_tokens or is_wasteful:
            groups.append([])
            width = length
        groups[-1].append([sample])
    return groups


def fewest_rows(samples: Sequence[Sample], width: int) -> list[_Row]:
    """Best fit often spills a few examples into one more row, which then costs a whole microbatch."""
    longest_first = _longest_first(samples)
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


def _longest_first(samples: Sequence[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: -len(sample.example))


def _length(row: Sequence[Sample]) -> int:
    return sum(len(sample.example) for sample in row)
