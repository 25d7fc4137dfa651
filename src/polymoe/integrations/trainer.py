"""`polymoe.MonitorCallback` brings the monitor and the report to transformers' Trainer."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from polymoe.config import MonitorConfig
from polymoe.errors import UserError, suggest
from polymoe.evidence.history import History
from polymoe.monitor.monitor import Monitor, finish_or_give_up
from polymoe.ranks.collectives import Ranks
from polymoe.report import write_report
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.files import atomic
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_evidence

_KEY = "polymoe_tasks"
_EVAL_LOSS = re.compile(r"eval(?:_(.+))?_loss")


class MonitorCallback(TrainerCallback):
    """`trainer.add_callback(MonitorCallback(trainer))` writes a run folder with a report to `output_dir/polymoe`.

    With several processes, add it on each. The first one writes.

    Args:
        trainer: its collator and steps are wrapped, since no callback event sees a batch.
        column: of the training data, with each example's task.
        tasks: their names, by default the column's values.
        options: for `polymoe.Monitor`. `every` defaults to that of `polymoe train`.
    """

    def __init__(
        self, trainer: Any, column: str = "task", *, tasks: Sequence[str] | None = None, **options: Any
    ) -> None:
        if trainer.args.n_gpu > 1:
            raise UserError("MonitorCallback: found several GPUs in one process. Start one for each, with torchrun.")
        self._world, accelerator = Ranks.world(), trainer.accelerator
        is_plain = accelerator.distributed_type == "NO" or accelerator.distributed_type.startswith("MULTI_")
        divides_more = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
        if trainer.args.world_size > 1 and (divides_more or not is_plain):
            raise UserError("MonitorCallback: the Trainer shards or splits the model. Use plain data parallelism.")
        names = _task_names(trainer.train_dataset, column) if tasks is None else tasks
        options.setdefault("every", MonitorConfig().every)
        self._new_monitor = lambda: Monitor(trainer.model, names, **options)
        self.monitor = self._new_monitor()
        self._trainer, self._column = trainer, column
        self._folder = RunFolder(Path(trainer.args.output_dir) / "polymoe")
        self._line: dict[str, float] = {}
        self._is_training, self._weight, self._resumed_from = False, 1.0, None

        trainer._set_signature_columns_if_needed()  # or the column is dropped as unused
        trainer._signature_columns.append(column)
        trainer.data_collator = _TaskCollator(trainer.data_collator, column, self.monitor.tasks)
        trainer.train = partial(self._train, trainer.train)
        trainer.get_batch_samples = partial(self._get_batch_samples, trainer.get_batch_samples)
        trainer.training_step = partial(self._training_step, trainer.training_step)
        trainer.prediction_step = partial(self._prediction_step, trainer.prediction_step)

    def _get_batch_samples(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, num_items = get(*args, **kwargs)
        numbered = _number_examples(self._world, [batch[_KEY].tolist() for batch in batches])
        for batch, ids_2X in zip(batches, numbered, strict=True):
            batch[_KEY] = ids_2X
        return batches, num_items

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        ids_2X = inputs.pop(_KEY)
        self._weight = 1.0 if num_items_in_batch is None else 1 / max(float(num_items_in_batch), 1)
        if not self._is_training:
            raise UserError("MonitorCallback: it was made but not added. Call trainer.add_callback(callback).")
        if (ids_2X[0] < 0).any():
            raise UserError(f"MonitorCallback: an example has no {self._column!r} that is one of {self.monitor.tasks}.")
        with self.monitor.record(*_token_ids(ids_2X, inputs)):
            return step(model, inputs, num_items_in_batch)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = resume_from_checkpoint
        return train(resume_from_checkpoint, *args, **kwargs)

    @staticmethod
    def _prediction_step(step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs.pop(_KEY, None)
        return step(model, inputs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.monitor, self._line, self._is_training = self._new_monitor(), {}, True
        step = state.global_step
        source = self._resumed_from if isinstance(self._resumed_from, str | Path) else _checkpoint(args, step)
        saved, is_first = Path(source) / MONITOR_FILE, self._world.rank == 0
        # The other ranks may not see the first one's disk.
        history = History.load(saved) if step and is_first and saved.exists() else None
        if (history := self._world.broadcast(history, "the monitor's saved evidence")) is not None:
            self.monitor.adopt(history)
        elif step:
            self.monitor.adopt(History(self.monitor.tasks, self.monitor.history.groups, step))
            self._warn(f"{saved} is missing, so the monitor's evidence starts again.")
        if is_first:
            with self._folder.claimed():
                self._folder.metrics.rewind(step or -1)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write_line()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        scaler = self._trainer.accelerator.scaler
        # The ranks' gradients are averaged, while the monitor adds them.
        scale = self._world.size * (1.0 if scaler is None else scaler.get_scale())
        self._line = finish_or_give_up(self.monitor, self._warn, loss_scale=scale, example_weights=self._weight)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float] | None = None, **_: Any) -> None:
        for key, value in (logs or {}).items():
            if key == "loss":
                self._line["train/loss"] = value
            elif match := _EVAL_LOSS.fullmatch(key):
                self._line["eval/loss" if match[1] is None else f"eval/loss/{match[1]}"] = value

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write_line()
        for folder in (_checkpoint(args, state.global_step), self._folder.path):
            if self._world.rank == 0 and folder.exists():  # a hyperparameter search keeps its checkpoints elsewhere
                self._save(folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write_line()
        if self._world.rank == 0:
            self._save(self._folder.path)
            write_report([self._folder.path])

    def _warn(self, message: str) -> None:
        if self._world.rank == 0:
            warnings.warn(message, stacklevel=1)

    def _write_line(self) -> None:
        """A step's losses are logged after it ends, so its line waits for the next event."""
        if self._line and self._world.rank == 0:
            self._folder.metrics.append(self.monitor.history.step, self._line)
        self._line = {}

    def _save(self, folder: Path) -> None:
        with atomic(folder / MONITOR_FILE, is_evidence) as draft:
            self.monitor.history.save(draft)


def _checkpoint(args: Any, step: int) -> Path:
    return Path(args.output_dir) / f"checkpoint-{step}"


def _value(item: Any) -> Any:
    return item.item() if hasattr(item, "item") else item


def _task_names(dataset: Any, column: str) -> list[str]:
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
class _TaskCollator:
    """Hides the column from the user's collator, which would try to pad it."""

    collate: Callable[[list[Any]], Any]
    column: str
    tasks: Sequence[str]

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        batch = self.collate([{key: value for key, value in row.items() if key != self.column} for row in examples])
        # An unknown task is an error only in training: evaluation data may have others, or no such column.
        batch[_KEY] = torch.tensor([self._number(_value(row.get(self.column))) for row in examples])
        return batch

    def _number(self, task: Any) -> int:
        if str(task) in self.tasks:
            return self.tasks.index(str(task))
        is_place = isinstance(task, int) and 0 <= task < len(self.tasks) and not all(map(str.isdigit, self.tasks))
        return task if is_place else -1


def _number_examples(world: Ranks, tasks_by_batch: list[list[int]]) -> list[Tensor]:
    """Returns [2, X] for each of a step's batches: its examples' tasks, and their numbers within the task. Batches go
    to the ranks in turn, so that order gives the numbers that one process would."""
    seen, of_this_rank = Counter[int](), []
    for turn in zip_longest(*world.gather(tasks_by_batch, "the tasks of the step's examples")):
        for rank, tasks in enumerate(turn):
            numbers = []
            for task in tasks or ():
                numbers.append(seen[task])
                seen[task] += 1
            if rank == world.rank and tasks is not None:
                of_this_rank.append(torch.tensor([tasks, numbers]))
    return of_this_rank


def _token_ids(ids_2X: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the ids for `Monitor.record`, from those of X examples."""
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
