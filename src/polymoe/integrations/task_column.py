"""Carries a data set's task column through a collator, and turns it into ids for the monitor."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from polymoe.errors import UserError, suggest
from polymoe.parallel.ranks import Ranks

KEY = "polymoe_tasks"


def _value(item: Any) -> Any:
    return item.item() if hasattr(item, "item") else item


def task_names(dataset: Any, column: str) -> list[str]:
    columns = getattr(dataset, "column_names", None)
    if columns is not None and column not in columns:
        raise UserError(f"MonitorCallback: the training data has no column {column!r}. {suggest(column, columns)}")
    if names := getattr((getattr(dataset, "features", None) or {}).get(column), "names", None):
        return list(names)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError("MonitorCallback: the training data is a stream, so its tasks are unknown. Give tasks=[...].")
    values = (
        dataset.unique(column) if columns is not None else {_value(dataset[i].get(column)) for i in range(len(dataset))}
    )
    if None in values:
        raise UserError(f"MonitorCallback: some training examples have no {column!r}. Give each one its task.")
    return [str(value) for value in sorted(values)]


@dataclass(frozen=True)
class TaskCollator:
    """Hides the column from the user's collator, which would try to pad it."""

    collate: Callable[[list[Any]], Any]
    column: str
    tasks: Sequence[str]

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        batch = self.collate([{key: value for key, value in row.items() if key != self.column} for row in examples])
        # An unknown task is an error only in training: evaluation data may have others, or no such column.
        batch[KEY] = torch.tensor([self._number(_value(row.get(self.column))) for row in examples])
        return batch

    def _number(self, task: Any) -> int:
        if str(task) in self.tasks:
            return self.tasks.index(str(task))
        is_place = isinstance(task, int) and 0 <= task < len(self.tasks) and not all(map(str.isdigit, self.tasks))
        return task if is_place else -1


def number_examples(world: Ranks, tasks_by_batch: list[list[int]]) -> list[Tensor]:
    """For each of a step's batches [2, X]: its examples' tasks, and their numbers within the task. Batches are dealt
    to the ranks in turn, so that order gives the numbers that one process would."""
    seen, own = Counter[int](), []
    for turn in zip_longest(*world.gather(tasks_by_batch, "the tasks of the step's examples")):
        for rank, tasks in enumerate(turn):
            numbers = []
            for task in tasks or ():
                numbers.append(seen[task])
                seen[task] += 1
            if rank == world.rank and tasks is not None:
                own.append(torch.tensor([tasks, numbers]))
    return own


def token_ids(ids_2X: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Task ids and example ids, from those of X examples."""
    task_X = ids_2X[0]
    tokens, mask, positions = (batch.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
    if tokens is not None and len(tokens) != len(task_X):
        is_start = None if positions is None or positions.shape != tokens.shape else positions.cpu() == 0
        if is_start is None or is_start.sum() != len(task_X):
            raise UserError(
                f"MonitorCallback: the collator made {len(tokens)} rows of {len(task_X)} examples, and no position_ids "
                "show where each starts. Use a collator that keeps a row for each, or DataCollatorWithFlattening."
            )
        task_ids, example_ids = ids_2X[:, is_start.flatten().cumsum(0).view_as(is_start) - 1]
        return task_ids, example_ids
    if mask is None or mask.ndim != 2 or "decoder_input_ids" in batch:
        return ids_2X[0], ids_2X[1]
    return torch.where(mask.cpu().bool(), ids_2X[0, :, None], -1), ids_2X[1]
