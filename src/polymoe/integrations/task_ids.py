"""Carries each example's task from a column of the Trainer's data to the tokens of its batch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from polymoe.data import IGNORE
from polymoe.errors import UserError, suggest
from polymoe.ranks.collectives import Ranks

# In a packed row of the data, it has each token's task. In a batch, it has the tasks of each row's examples.
KEY = "polymoe_tasks"
_NO_EXAMPLE = -2


class BatchExamples(NamedTuple):
    ids_2X: Tensor  # their tasks, and their numbers within the task
    counts_R: Tensor  # in each row of the data


def task_names(dataset: Any, column: str) -> list[str]:
    require_column(dataset, column)
    if names := getattr((getattr(dataset, "features", None) or {}).get(column), "names", None):
        return list(names)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError("MonitorCallback: the training data is a stream, so its tasks are unknown. Give tasks=[...].")
    if getattr(dataset, "column_names", None) is not None:
        values = dataset.unique(column)
    else:
        values = {_value(dataset[i].get(column)) for i in range(len(dataset))}
    if None in values:
        raise UserError(f"MonitorCallback: some training examples have no {column!r}. Give each one its task.")
    return [str(value) for value in sorted(values)]


def require_column(dataset: Any, column: str) -> None:
    columns = getattr(dataset, "column_names", None)
    if columns is not None and column not in columns:
        raise UserError(f"MonitorCallback: the training data has no column {column!r}. {suggest(column, columns)}")


def task_number(tasks: Sequence[str], cell: Any) -> int:
    """An unknown task is -1, which is an error only in training: evaluation data may have others, or no such column."""
    task = _value(cell)
    if str(task) in tasks:
        return tasks.index(str(task))
    is_place = isinstance(task, int) and 0 <= task < len(tasks) and not all(map(str.isdigit, tasks))
    return task if is_place else -1


def _value(item: Any) -> Any:
    return item.item() if hasattr(item, "item") else item


@dataclass(frozen=True)
class TaskCollator:
    """Hides the column from the user's collator, which would try to pad it."""

    collate: Callable[[list[Any]], Any]
    column: str
    tasks: Sequence[str]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        hidden = self.column, KEY
        batch = self.collate([{key: value for key, value in row.items() if key not in hidden} for row in rows])
        batch[KEY] = pad_sequence([self.tasks_in(row) for row in rows], batch_first=True, padding_value=_NO_EXAMPLE)
        return batch

    def tasks_in(self, row: Mapping[str, Any]) -> Tensor:
        starts = example_starts(row)
        if KEY in row:
            return torch.tensor([int(row[KEY][start]) for start in starts])
        return torch.tensor([task_number(self.tasks, row.get(self.column))] * len(starts))


def example_starts(row: Mapping[str, Any]) -> list[int]:
    """A row that TRL has packed gives the lengths of its examples."""
    return [0, *accumulate(map(int, row["seq_lengths"][:-1]))] if "seq_lengths" in row else [0]


def number_examples(world: Ranks, collated: Sequence[Tensor]) -> list[BatchExamples]:
    """Takes what the collator has added to each of a step's batches. Batches go to the ranks in turn, so that order
    gives the numbers that one process would."""
    collated = [tasks.cpu() for tasks in collated]
    own = [tasks[tasks != _NO_EXAMPLE].tolist() for tasks in collated]
    seen, of_this_rank = Counter[int](), []
    for turn in zip_longest(*world.gather(own, "the tasks of the step's examples")):
        for rank, tasks in enumerate(turn):
            numbers = []
            for task in tasks or ():
                numbers.append(seen[task])
                seen[task] += 1
            if rank == world.rank and tasks is not None:
                of_this_rank.append(torch.tensor([tasks, numbers]))
    counts = [(tasks != _NO_EXAMPLE).sum(dim=1) for tasks in collated]
    return list(map(BatchExamples, of_this_rank, counts))


def token_ids(examples: BatchExamples, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the ids for `Monitor.record`."""
    ids_2X, num_examples = examples.ids_2X, examples.ids_2X.shape[1]
    tokens, mask, positions = (batch.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
    has_positions = tokens is not None and positions is not None and positions.shape == tokens.shape
    is_packed = tokens is not None and len(tokens) != num_examples
    if has_positions and (is_packed or mask is None) and (example_BS := _by_positions(examples, batch)) is not None:
        task_BS, number_BS = ids_2X[:, example_BS]
        return torch.where(example_BS >= 0, task_BS, -1), number_BS
    if is_packed:
        raise UserError(
            f"MonitorCallback: the collator made {len(batch['input_ids'])} rows of {num_examples} examples, and no "
            "position_ids show where each starts. Use a collator that keeps a row for each, or "
            "DataCollatorWithFlattening."
        )
    if mask is None or mask.ndim != 2 or "decoder_input_ids" in batch:
        return ids_2X[0], ids_2X[1]
    return torch.where(mask.cpu().bool(), ids_2X[0, :, None], -1), ids_2X[1]


def _by_positions(examples: BatchExamples, batch: Mapping[str, Any]) -> Tensor | None:
    """Returns each token's example, or -1 for padding, if the positions restart with each example.

    TRL pads a row with one more sequence, which has no labels.
    """
    is_start_BS = batch["position_ids"].cpu() == 0
    sequence_BS, labels = is_start_BS.cumsum(dim=1) - 1, batch.get("labels")
    is_padding_BS = torch.zeros_like(is_start_BS)
    is_flattened = len(is_start_BS) == 1
    if is_flattened or len(is_start_BS) == len(examples.counts_R):
        counts_B = examples.counts_R.sum()[None] if is_flattened else examples.counts_R
        is_padding_BS = sequence_BS == counts_B[:, None]
        if labels is None or labels.shape != is_start_BS.shape or (labels.cpu()[is_padding_BS] != IGNORE).any():
            is_padding_BS = torch.zeros_like(is_start_BS)
    is_start_BS &= ~is_padding_BS
    if is_start_BS.sum() != examples.ids_2X.shape[1] or not is_start_BS[:, 0].all():
        return None
    return (is_start_BS.flatten().cumsum(0).view_as(is_start_BS) - 1).masked_fill(is_padding_BS, -1)
