"""A rank's part of a data set: every example belongs to exactly one rank, and none is added to fill up."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from polymoe.errors import UserError
from polymoe.parallel.ranks import Ranks

_SAME_DATA = "Give every rank the whole data set, in the same order and without random changes; evaluate splits it."


class Shard:
    """Examples are dealt in turn, which evens out data that is sorted by length or by task."""

    def __init__(self, dataset: Any, world: Ranks) -> None:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, str | bytes | Mapping) or not (is_indexed or hasattr(dataset, "__iter__")):
            raise UserError(
                f"evaluate: found a {type(dataset).__name__} as the data set. Give a list of examples, one split of a "
                "data set, or an iterable."
            )
        self._dataset, self._world = dataset, world
        self._kept: dict[int, Any] = {}
        self.digests: list[bytes] = []  # of the examples that this rank has handed out, for the first rank to check
        if is_indexed and not isinstance(dataset, IterableDataset):
            self.total = len(dataset)
            return
        self.total = 0
        for index, example in enumerate(dataset):
            self.total += 1
            if world.rank in (0, index % world.size) or index == 0:
                self._kept[index] = example

    def __getitem__(self, index: int) -> Any:
        return self._kept[index] if index in self._kept else self._dataset[index]

    def require_same_total(self) -> None:
        totals = self._world.gather(self.total, "the sizes of the data set")
        if other := next((rank for rank, total in enumerate(totals) if total != totals[0]), None):
            raise UserError(
                f"evaluate: rank 0 has {totals[0]} examples, rank {other} has {totals[other]}. {_SAME_DATA}"
            )

    def batches(self, size: int) -> Iterator[list[Any]]:
        own = range(self._world.rank, self.total, self._world.size)
        for start in range(0, len(own), size):
            batch = {index: self[index] for index in own[start : start + size]}
            if self._world.rank == 0:
                self._kept |= batch
            else:
                self.digests += map(_digest, batch.values())
            yield list(batch.values())

    def all_examples(self, digests: Sequence[Sequence[bytes]]) -> list[Any]:
        """On the first rank, with each rank's `digests`: they prove that every prediction meets its own example."""
        examples = [self[index] for index in range(self.total)]
        for index, example in enumerate(examples):
            turn, rank = divmod(index, self._world.size)
            if rank and digests[rank][turn] != _digest(example):
                raise UserError(f"evaluate: example {index} differs between rank 0 and rank {rank}. {_SAME_DATA}")
        return examples


def _digest(example: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for part in _content(example):
        digest.update(part)
    return digest.digest()


def _content(value: Any) -> Iterator[bytes]:
    """A pickle would not do: it holds addresses, and sets in an order of its own. Other objects count by type only."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        yield from sorted(map(_digest, value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _content(item)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    else:
        yield ascii(value if isinstance(value, str | bytes | int | float) else type(value).__name__).encode()
