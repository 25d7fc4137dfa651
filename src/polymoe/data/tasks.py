"""The `tasks:` section of a config to token stores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from polymoe.config import TaskConfig
from polymoe.data.check import check_all, sides
from polymoe.data.encode import Encoder
from polymoe.data.holdout import count_overlap, held_rows
from polymoe.data.sampling import TokenisedSource
from polymoe.data.task_source import TaskSource
from polymoe.data.token_store import TokenStore, empty_store, tokenizer_digest
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Task:
    name: str
    weight: float
    train: TokenStore
    eval: TokenStore
    whole: TokenStore | None  # the train source, before any of it is held out
    sources: Mapping[str, str]  # a digest of each side's content, if it was opened
    num_withheld: int  # examples that it leaves out only because other tasks hold out their records
    num_overlapping: int = 0  # eval examples whose prompt or record some task trains on
    is_watched: bool = False  # it has only eval examples, and never trains


def prepare_tasks(
    tasks: Mapping[str, TaskConfig],
    tokenizer: "PreTrainedTokenizerBase",
    *,
    cache: Path,
    seq_len: int | None = None,
    context: int | None = None,
    max_eval_examples: int | None = None,
    eval_only: bool = False,
    stop_tokens: Collection[int] = (),
) -> list[Task]:
    """Returns the tasks in the order given, so that a task's id is its index.

    Without `seq_len` nothing is cut, and a prompt or chat that is longer than `context` is refused.
    With `eval_only`, a task that has an eval source gets an empty `train`, and its train source is not opened.
    """
    # Every source is checked first, so that a mistake in the last task does not wait for the others' tokens.
    opened = {(name, side): TaskSource(tasks[name], name, side, cache) for name, side in sides(tasks, eval_only)}
    encoders = {
        name: Encoder(tokenizer, task, f"tasks.{name}", stop_tokens=stop_tokens, seq_len=seq_len, context=context)
        for name, task in tasks.items()
    }
    for (name, _), source in opened.items():
        for raw in source.first:
            encoders[name].check(raw)
    check_all(list(opened.values()))
    tokenizer_id = f"{tokenizer_digest(tokenizer)} {sorted(stop_tokens)}"
    tokenised = {place: TokenisedSource(source, encoders[place[0]], tokenizer_id) for place, source in opened.items()}

    trained = {name: source for (name, side), source in tokenised.items() if side == "train"}
    shares = {name: task.holdout if task.eval is None else 0 for name, task in tasks.items()}
    held = _hold_out(trained, shares)

    prepared = []
    for name, task in tasks.items():
        train, held_out, whole = empty_store(), empty_store(), None
        if name in trained:
            (train, held_out), whole = trained[name].split(held[name], shares[name]), trained[name].store
            if not len(train):
                raise UserError(
                    f"tasks.{name}.train: other tasks hold out all of its records for evaluation. Give those tasks "
                    "an 'eval' file, or this one more records."
                )
        if shares[name]:
            evaluated, withheld = held_out.spread(max_eval_examples), 0
        else:
            evaluated = _evaluated(tokenised.get((name, "eval")), task, max_eval_examples)
            withheld = len(held_out.usable_rows)
        sources = {side: opened[name, side].content for side in ("train", "eval") if (name, side) in opened}
        prepared.append(Task(name, task.weight, train, evaluated, whole, sources, withheld, is_watched=task.is_watched))
    overlaps = count_overlap([task.eval for task in prepared], [task.train for task in prepared])
    return [replace(task, num_overlapping=count) for task, count in zip(prepared, overlaps, strict=True)]


def _hold_out(sources: Mapping[str, TokenisedSource], shares: Mapping[str, float]) -> dict[str, np.ndarray]:
    """A sample is drawn from what the holdout leaves, and its tokens may show the holdout new relations."""
    while True:
        held = held_rows({name: source.store for name, source in sources.items()}, shares)
        if not sum(source.extend(held[name], shares[name]) for name, source in sources.items()):
            return held


def _evaluated(source: TokenisedSource | None, task: TaskConfig, most: int | None) -> TokenStore:
    if source is None:
        return empty_store()
    if not (task.is_watched and task.max_examples):
        return source.store.head(most)
    while source.extend(none_held := np.zeros(len(source.store.row_groups), bool), 0):
        pass
    return source.split(none_held, 0)[0].spread(most)
