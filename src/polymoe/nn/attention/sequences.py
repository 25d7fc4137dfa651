"""The tables that show a forest of documents to flash attention.

Each branch is one sequence, whose keys begin with the prefix that it shares. The kernel's causal rule aligns the last
query with the last key, so that is all that sharing takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# One call gathers at most this many keys for each token of the microbatch, or else the second number in all.
_MOST_KEYS_A_TOKEN, _FEW_KEYS = 4, 16_384
_KERNEL_TILE = 128

# The tokens that a branch sees. The last span is the branch itself.
Path = tuple[slice, ...]


class Sizes(NamedTuple):
    """They are rounded up, so that many microbatches have the same."""

    sequences: int
    longest_queries: int
    longest_keys: int
    gathered_keys: int  # 0 if nothing is shared

    def joined(self, other: "Sizes") -> "Sizes":
        """Returns sizes that hold both, if they are of the same width."""
        return Sizes(*map(max, self, other))


class FlashCall(NamedTuple):
    """Holds the arguments of one call, on the device."""

    queries: slice
    sizes: Sizes
    table: Tensor

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """Says where each sequence's queries and keys begin, and how many of them one may have."""
        query_S, key_S = self.table[: 2 * (self.sizes.sequences + 1)].chunk(2)
        return query_S, key_S, self.sizes.longest_queries, self.sizes.longest_keys

    @property
    def gather(self) -> tuple[Tensor, ...]:
        """Gives the token of each key, and the row that gets its gradient. That of padding lies past the tokens."""
        return self.table[2 * (self.sizes.sequences + 1) :].chunk(2)


class Sequences:
    """Neighbouring branches that make one call, in a microbatch of `num_tokens`."""

    def __init__(self, paths: Sequence[Path], num_tokens: int, is_shared: bool) -> None:
        self._paths, self._num_tokens = paths, num_tokens
        self._lengths_2S = np.array([[length(path[-1:]), length(path)] for path in paths]).T
        queries, keys = (max(_power_of_two(int(size)), _KERNEL_TILE) for size in self._lengths_2S.max(axis=1))
        num_keys = int(self._lengths_2S[1].sum())
        self.sizes = Sizes(_power_of_two(len(paths)), queries, keys, is_shared * (num_keys + -num_keys % num_tokens))
        self.queries = slice(paths[0][-1].start, paths[-1][-1].stop)

    def table(self, sizes: Sizes) -> Tensor:
        """Returns a call's table on the host. `sizes` may exceed its own: further sequences are empty."""
        lengths_2S = np.pad(self._lengths_2S, ((0, 0), (1, sizes.sequences - len(self._paths))))
        parts = [lengths_2S.cumsum(axis=1).ravel()]
        if sizes.gathered_keys:
            key_K = np.concatenate([np.arange(span.start, span.stop) for path in self._paths for span in path])
            padding = np.arange(sizes.gathered_keys - len(key_K)) % self._num_tokens
            parts += [key_K, padding, key_K, self._num_tokens + padding]
        return torch.from_numpy(np.concatenate(parts).astype(np.int32))


def in_calls(paths: Sequence[Path]) -> list[Sequences]:
    """There is only one call, unless very much is shared."""
    num_tokens, is_shared = paths[-1][-1].stop, any(len(path) > 1 for path in paths)
    calls: list[list[Path]] = []
    room = 0
    for path in paths:
        if length(path) > room:
            calls.append([])
            room = max(_MOST_KEYS_A_TOKEN * num_tokens, _FEW_KEYS)
        calls[-1].append(path)
        room -= length(path)
    return [Sequences(own, num_tokens, is_shared) for own in calls]


def length(path: Path) -> int:
    return sum(span.stop - span.start for span in path)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
