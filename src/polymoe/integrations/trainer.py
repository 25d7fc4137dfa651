"""`polymoe.MonitorCallback` brings the monitor and the report to transformers' Trainer."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from polymoe.config import MonitorConfig
from polymoe.errors import UserError
from polymoe.evidence.history import History
from polymoe.integrations.prefix import find_prefix, text_of
from polymoe.integrations.task_ids import (
    KEY,
    TaskCollator,
    number_examples,
    require_column,
    task_names,
    task_number,
    token_ids,
)
from polymoe.integrations.trl_packing import check_packing, has_packed, packed_with_tasks
from polymoe.monitor.monitor import Monitor, finish_or_give_up
from polymoe.ranks.collectives import Ranks
from polymoe.report import write_report
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.files import atomic
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_evidence

_EVAL_LOSS = re.compile(r"eval(?:_(.+))?_loss")


class MonitorCallback(TrainerCallback):
    """`trainer.add_callback(MonitorCallback(trainer))` writes a run folder with a report to `output_dir/polymoe`.

    With several processes, add it on each. The first one writes.

    Args:
        trainer: its collator and steps are wrapped, since no callback event sees a batch.
        column: of the training data, with each example's task.
        tasks: their names, by default the column's values.
        dataset: the training data as TRL's `SFTTrainer` got it. Only `packing=True` needs it, which drops the column.
        options: for `polymoe.Monitor`. `every` defaults to that of `polymoe train`, and `prefix` is found in the data.
    """

    def __init__(
        self,
        trainer: Any,
        column: str = "task",
        *,
        tasks: Sequence[str] | None = None,
        dataset: Any = None,
        **options: Any,
    ) -> None:
        if trainer.args.n_gpu > 1:
            raise UserError("MonitorCallback: found several GPUs in one process. Start one for each, with torchrun.")
        self._world, accelerator = Ranks.world(), trainer.accelerator
        is_plain = accelerator.distributed_type == "NO" or accelerator.distributed_type.startswith("MULTI_")
        divides_more = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
        if trainer.args.world_size > 1 and (divides_more or not is_plain):
            raise UserError("MonitorCallback: the Trainer shards or splits the model. Use plain data parallelism.")
        if is_packed := has_packed(trainer):
            check_packing(trainer, dataset, column)
            require_column(dataset, column)
        names = task_names(dataset if is_packed else trainer.train_dataset, column) if tasks is None else tasks
        options.setdefault("every", MonitorConfig().every)
        self.monitor, self._options = Monitor(trainer.model, names, **options), options
        self._trainer, self._column = trainer, column
        self._folder = RunFolder(Path(trainer.args.output_dir) / "polymoe")
        self._line: dict[str, float] = {}
        self._is_training, self._weight, self._resumed_from = False, 1.0, None

        if is_packed:
            number_of = partial(task_number, self.monitor.tasks)
            trainer.train_dataset = packed_with_tasks(trainer, dataset, column, number_of)
        trainer._set_signature_columns_if_needed()  # or the column is dropped as unused
        trainer._signature_columns.append(KEY if is_packed else column)
        trainer.data_collator = self._collator = TaskCollator(trainer.data_collator, column, self.monitor.tasks)
        trainer.train = partial(self._train, trainer.train)
        trainer.get_batch_samples = partial(self._get_batch_samples, trainer.get_batch_samples)
        trainer.training_step = partial(self._training_step, trainer.training_step)
        trainer.prediction_step = partial(self._prediction_step, trainer.prediction_step)

    def _get_batch_samples(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, num_items = get(*args, **kwargs)
        numbered = number_examples(self._world, [batch[KEY] for batch in batches])
        for batch, examples in zip(batches, numbered, strict=True):
            batch[KEY] = examples
        return batches, num_items

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        examples = inputs.pop(KEY)
        self._weight = 1.0 if num_items_in_batch is None else 1 / max(float(num_items_in_batch), 1)
        if not self._is_training:
            raise UserError("MonitorCallback: it was made but not added. Call trainer.add_callback(callback).")
        if (examples.ids_2X[0] < 0).any():
            raise UserError(f"MonitorCallback: an example has no {self._column!r} that is one of {self.monitor.tasks}.")
        task_ids, example_ids = token_ids(examples, inputs)
        text = None if self.monitor.history.prefix is None else text_of(inputs)
        if text is not None and task_ids.ndim == 1:
            task_ids = task_ids[:, None].expand(text.tokens.shape)
        with self.monitor.record_text(task_ids, example_ids, text):
            return step(model, inputs, num_items_in_batch)

    def _train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = resume_from_checkpoint
        return train(resume_from_checkpoint, *args, **kwargs)

    @staticmethod
    def _prediction_step(step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs.pop(KEY, None)
        return step(model, inputs, *args, **kwargs)

    def _new_monitor(self) -> Monitor:
        options = self._options
        if "prefix" not in options:  # ranks may stream different data
            prefix = self._world.broadcast(find_prefix(self._trainer, self._collator), "the tasks' common prefix")
            options = options | {"prefix": prefix}
        return Monitor(self._trainer.model, self.monitor.tasks, **options)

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
            self.monitor.history.step = step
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
