"""Finds the leading tokens that examples share, and divides examples so that few of those are computed twice."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from polymoe.data.mixture import Sample

# Examples may share a prefix only if this gives the same for them.
SharingKey = Callable[[Sample], Hashable]

# Attention is dearer behind a shared prefix, which a prefix of less than this part of an example does not repay.
_LEAST_SHARE = 1 / 32


class Branch(NamedTuple):
    sample: Sample
    shared: int  # how many of its leading tokens the branch before it has too

    @property
    def own(self) -> int:
        return len(self.sample.example) - self.shared


# Its branches are in depth-first order, and the first shares nothing.
Tree = list[Branch]


def grow(samples: Sequence[Sample], key: SharingKey) -> Tree:
    """In the order of their tokens, each example shares the most with its neighbours."""
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    tree = []
    for group in groups.values():
        before = np.empty(0, np.int32)
        for sample in sorted(group, key=lambda sample: sample.example.tokens.astype(np.int32).tobytes()):
            tokens = sample.example.tokens
            shared = _common_length(before, tokens)
            tree.append(Branch(sample, shared if shared >= _LEAST_SHARE * len(tokens) else 0))
            before = tokens
    return tree


def computed_tokens(tree: Tree) -> int:
    return sum(branch.own for branch in tree)


def cut(tree: Tree, tokens: int) -> list[Tree]:
    """Returns the fewest runs of neighbours that compute at most so many tokens each, or hold one example."""
    parts: list[Tree] = []
    room = -1
    for branch in tree:
        if branch.own > room:
            parts.append([])
            branch, room = Branch(branch.sample, 0), tokens
        parts[-1].append(branch)
        room -= branch.own
    return parts


def cut_evenly(tree: Tree, count: int) -> list[Tree]:
    """Returns `count` runs of neighbours, of which the largest is as small as can be. The last may be empty."""
    low, high = 0, computed_tokens(tree)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(tree, middle)) <= count else (middle + 1, high)
    parts = cut(tree, low)
    return parts + [[] for _ in range(count - len(parts))]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
