"""`polymoe.evaluate`."""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.evaluation.shard import Shard
from polymoe.nn.modes import evaluation_mode
from polymoe.parallel.lockstep import failing_together
from polymoe.parallel.logs import rank_log
from polymoe.parallel.plan import parallel_of
from polymoe.parallel.ranks import Ranks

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

    Call it on every rank with the whole data set. It also works without a process group. See docs/evaluation.md.

    Args:
        predict: from a list of examples to one prediction for each.
        dataset: a sequence, a map-style or Hugging Face data set, or an iterable.
        metric: from all predictions and all examples, in the data's order, to a dict. It runs once, on rank 0.
        batch_size: the most examples that `predict` gets at a time.
        model: the one that `predict` uses, which is meanwhile in evaluation mode, without gradients. A model with
            split experts or sharding must be given, since ranks that have run out still take part in its passes.
        log: a file that takes all that is printed meanwhile. For log.txt, rank 1 appends to log.rank1.txt.
    """
    world = Ranks.world()
    with _keeping_random_state(), ExitStack() as logging:
        with failing_together(world, "reading the data set"):
            if log is not None:
                logging.enter_context(rank_log(Path(log)))
            if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
                raise UserError(f"evaluate: found batch_size={batch_size!r}. Give a positive whole number.")
            shard = Shard(dataset, world)
        shard.require_same_total()

        parallel = None if model is None else parallel_of(model)
        together = failing_together(world, "predict")
        if parallel is not None:
            together = parallel.in_lockstep(idle=lambda: shard.total and _predict(predict, [shard[0]]))
        with ExitStack() as modes, together:
            if model is not None:
                modes.enter_context(evaluation_mode(model))
                modes.enter_context(torch.no_grad())
            own = [_predict(predict, batch) for batch in shard.batches(batch_size)]
        parts = world.gather_on_first((own, shard.digests), "the other ranks' predictions")

        result = b""
        with failing_together(world, "the metric"):
            if world.rank == 0:
                predictions = [None] * shard.total
                for rank, (batches, _) in enumerate(parts):
                    predictions[rank :: world.size] = chain.from_iterable(map(pickle.loads, batches))
                result = _score(metric, predictions, shard.all_examples([digests for _, digests in parts]))
        return pickle.loads(world.broadcast(result, "the metric's result"))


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


def _score(metric: Metric, predictions: list[Any], examples: list[Any]) -> bytes:
    result = metric(predictions, examples)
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
    """Also on one process, so that what works there works on many."""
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
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
