"""What a run shows: its messages, progress bar and tables, on the console and in the log."""

import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, TypeVar

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from polymoe.errors import UserError
from polymoe.run.callbacks import Callback, RunState
from polymoe.run.evaluation import Scores

# Without a terminal there is no bar; a line is printed this often instead.
_SECONDS_BETWEEN_LINES = 15

Step = TypeVar("Step")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit. But Ctrl-C also ends a `tee`, and the run has yet to save."""
        self.quiet = True
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def plain_console(file: IO[str] | None = None, width: int | None = None) -> Console:
    """Task names and paths are users' text, never markup."""
    return _Console(file=file, width=width, markup=False, emoji=False, highlight=False)


class Display(Callback):
    def __init__(self, log: IO[str], quiet: bool) -> None:
        self._console, self._log = plain_console(sys.stdout), plain_console(log, width=120)
        self._console.quiet = quiet
        columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self.bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)

    def print(self, message: RenderableType) -> None:
        self._log.print(message, soft_wrap=isinstance(message, str))
        with suppress(OSError):  # a closed terminal
            self._console.print(message, soft_wrap=isinstance(message, str))

    def on_start(self, run: RunState) -> None:
        self._task = self.bar.add_task("", total=run.config.train.steps, completed=run.step)
        self._first_step, self._started, self._last_line = run.step, time.monotonic(), 0.0
        self.bar.start()

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        now, place = time.monotonic(), f"step {run.step}/{run.config.train.steps}"
        if run.step == 0:
            self._started = now
        else:
            left = (now - self._started) / (run.step - self._first_step) * (run.config.train.steps - run.step)
            status = (
                f"loss {metrics['train/loss']:.4f}  {metrics['train/tokens_per_second']:,.0f} tokens/s  "
                f"{timedelta(seconds=round(left))} left"
            )
            self.bar.update(self._task, completed=run.step, description=status)
            if now - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = now
                (self._log if self._console.is_terminal else self).print(f"{place}  {status}")
        if "train/skipped" in metrics:
            self.print(f"{place}  skipped: the loss or its gradient is not finite")
        losses = [f"{name} {metrics[key]:.4f}" for name in run.config.tasks if (key := f"eval/loss/{name}") in metrics]
        if losses:
            self.print(f"{place}  eval loss: {'  '.join(losses)}")

    def on_end(self, run: RunState, summary: dict[str, Any]) -> None:
        self.bar.stop()
        table = _table("Eval loss before", "After", "Change")
        for name, task in summary["tasks"].items():
            before, after = task["before"], task["after"]
            change = "-" if before is None or after is None else f"{after - before:+.4f}"
            table.add_row(Text(name), _loss(before), _loss(after), change)
        self.print(table)
        self.print(f"{summary['status'].capitalize()} at step {run.step}. The run is in {summary['output']}")

    def track(self, steps: Sequence[Step]) -> Iterator[Step]:
        """The bar, or a line now and then, for steps that are not training."""
        last_line = time.monotonic()
        with self.bar:
            for number, step in enumerate(self.bar.track(steps, description=""), start=1):
                yield step
                if not self._console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    last_line = time.monotonic()
                    self.print(f"step {number}/{len(steps)}")

    def show_findings(self, findings: Sequence[str], report: Path) -> None:
        self.print("\n".join(["", *(f"- {finding}" for finding in findings), "", f"The report is {report}"]))


@contextmanager
def open_display(log_path: Path, quiet: bool) -> Iterator[Display]:
    with log_path.open("a", encoding="utf-8") as log:
        display = Display(log, quiet)
        try:
            yield display
        except Exception as error:
            log.write(f"{error}\n" if isinstance(error, UserError) else traceback.format_exc())
            raise
        finally:
            with suppress(OSError):
                display.bar.stop()


def scores_table(scores: Scores) -> Table:
    table = _table("Eval loss", "Examples", "Target tokens")
    for name, score in scores.items():
        table.add_row(Text(name), _loss(score["loss"]), f"{score['examples']:,}", f"{score['tokens']:,}")
    return table


def _table(*number_columns: str) -> Table:
    table = Table("Task", box=box.SIMPLE_HEAD)
    for title in number_columns:
        table.add_column(title, justify="right")
    return table


def _loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
