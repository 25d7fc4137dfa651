"""Shards a data set over the ranks, predicts each example once, and scores all predictions together."""

import dataclasses
import hashlib
import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from polymoe.errors import UserError
from polymoe.nn.probing import evaluation_mode
from polymoe.parallel.parallelize import parallel_of
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together, on_first_rank
from polymoe.ranks.logs import rank_log

_SAME_DATA = "Give every rank the whole data set, in the same order and without random changes; evaluate splits it."

Predict = Callable[[list[Any]], Iterable[Any]]
Metric = Callable[[list[Any], list[Any]], Mapping[str, Any]]


def evaluate(
    predict: Predict,
    dataset: Any,
    metric: Metric,
    *,
    batch_size: int = 32,
    model: nn.Module | None = None,
    log: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Predicts every example exactly once, spread over the ranks, and returns the metric's dict on all of them.

    Call it on every rank with the whole data set. It also works without a process group. See docs/reference/python.md.

    Args:
        predict: from a list of examples to one prediction for each.
        dataset: a sequence, a map-style or Hugging Face data set, or an iterable.
        metric: from all predictions and all examples, in the data's order, to a dict. It runs once, on rank 0.
        batch_size: the most examples that `predict` gets at a time.
        model: the one that `predict` uses, which is meanwhile in evaluation mode, without gradients. A model with
            split weights or sharding must be given, since ranks that have run out still take part in its passes.
        log: a file that takes all that is printed meanwhile. For log.txt, rank 1 appends to log.rank1.txt.
    """
    world, parallel = Ranks.world(), None if model is None else parallel_of(model)
    tensor, data = (Ranks(), world) if parallel is None else (parallel.mesh.tensor, parallel.mesh.data)
    with _keeping_random_state(), ExitStack() as logging:
        with failing_together(world, "reading the data set"):
            if log is not None:
                logging.enter_context(rank_log(Path(log)))
            if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
                raise UserError(f"evaluate: found batch_size={batch_size!r}. Give a positive whole number.")
            shard = _DataShard(dataset, data)
        shard.require_same_total(world)
        if tensor.size > 1:  # they predict the same examples together, so what they sample must be the same
            torch.manual_seed(tensor.broadcast(int(torch.randint(1 << 62, (), device="cpu")), "the seed for sampling"))

        together = failing_together(world, "predict")
        if parallel is not None:
            together = parallel.in_lockstep(idle=lambda: shard.total and _predict(predict, [shard[0]]))
        with ExitStack() as modes, together:
            if model is not None:
                modes.enter_context(evaluation_mode(model))
                modes.enter_context(torch.no_grad())
            predicted = [_predict(predict, batch) for batch in shard.batches(batch_size)]
        parts = data.gather_on_first((predicted, shard.digests), "the other ranks' predictions")
        return pickle.loads(on_first_rank(world, "the metric", lambda: _score(metric, shard, parts)))


class _DataShard:
    """Examples are dealt in turn, which evens out data that is sorted by length or by task."""

    def __init__(self, dataset: Any, ranks: Ranks) -> None:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, str | bytes | Mapping) or not (is_indexed or hasattr(dataset, "__iter__")):
            raise UserError(
                f"evaluate: found a {type(dataset).__name__} as the data set. Give a list of examples, one split of a "
                "data set, or an iterable."
            )
        self._dataset, self._ranks = dataset, ranks
        self._kept: dict[int, Any] = {}
        self.digests: list[bytes] = []  # of the examples that this rank has handed out, for the first rank to check
        if is_indexed and not isinstance(dataset, IterableDataset):
            self.total = len(dataset)
            return
        self.total = 0
        for index, example in enumerate(dataset):
            self.total += 1
            if ranks.rank in (0, index % ranks.size) or index == 0:
                self._kept[index] = example

    def __getitem__(self, index: int) -> Any:
        return self._kept[index] if index in self._kept else self._dataset[index]

    def require_same_total(self, world: Ranks) -> None:
        totals = world.gather(self.total, "the sizes of the data set")
        if other := next((rank for rank, total in enumerate(totals) if total != totals[0]), None):
            raise UserError(
                f"evaluate: rank 0 has {totals[0]} examples, rank {other} has {totals[other]}. {_SAME_DATA}"
            )

    def batches(self, size: int) -> Iterator[list[Any]]:
        indices = range(self._ranks.rank, self.total, self._ranks.size)
        for start in range(0, len(indices), size):
            batch = {index: self[index] for index in indices[start : start + size]}
            if self._ranks.rank == 0:
                self._kept |= batch
            else:
                self.digests += map(_digest, batch.values())
            yield list(batch.values())

    def all_examples(self, digests: Sequence[Sequence[bytes]]) -> list[Any]:
        """Runs on the first rank. Each rank's `digests` prove that every prediction meets its own example."""
        examples = [self[index] for index in range(self.total)]
        for index, example in enumerate(examples):
            turn, rank = divmod(index, self._ranks.size)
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


def _predict(predict: Predict, batch: list[Any]) -> bytes:
    count, found = len(batch), predict(batch)
    is_scalar = getattr(found, "ndim", None) == 0
    if is_scalar or isinstance(found, str | bytes | Mapping) or not isinstance(found, Iterable):
        raise UserError(f"evaluate: predict returned one {type(found).__name__}. Return a prediction for each example.")
    predictions = list(found)
    if len(predictions) != count:
        raise UserError(
            f"evaluate: predict returned {len(predictions)} predictions for {count} examples. Return one for each, "
            "such as None or an empty list where there is nothing to predict."
        )
    return _pickled(predictions, "predict")


def _score(metric: Metric, shard: _DataShard, parts: Sequence[tuple[list[bytes], list[bytes]]]) -> bytes:
    """`parts` has each rank's batches of predictions, and its digests."""
    predictions = [None] * shard.total
    for rank, (batches, _) in enumerate(parts):
        predictions[rank :: len(parts)] = chain.from_iterable(map(pickle.loads, batches))
    result = metric(predictions, shard.all_examples([digests for _, digests in parts]))
    if not isinstance(result, Mapping):
        raise UserError(f"evaluate: the metric returned a {type(result).__name__}. Return a dict of named results.")
    return _pickled(dict(result), "the metric")


class _HostPickler(pickle.Pickler):
    """Reaches the tensors in any kind of object. They are copied, since a row would bring its whole batch along."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(value: Any, source: str) -> bytes:
    """It pickles also on one process, so that what works there works on many."""
    file = io.BytesIO()
    try:
        _HostPickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"evaluate: {source} returned something that cannot be pickled ({error}). Return plain data."
        ) from None
    return file.getvalue()


def _keeping_random_state() -> AbstractContextManager[None]:
    """What follows must not depend on whether, or on how many ranks, there was an evaluation."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        module = torch.get_device_module(accelerator)
        # Reading a generator would start a GPU that the caller does not use. MPS cannot say whether it has started.
        if getattr(module, "is_initialized", module.is_available)():
            return torch.random.fork_rng([torch.accelerator.current_device_index()], device_type=accelerator.type)
    return torch.random.fork_rng([])
