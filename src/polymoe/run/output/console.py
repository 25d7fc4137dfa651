"""What a run shows: its messages, progress bar and tables, on the console and in the log."""

import math
import os
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, TypeVar

from rich import box
from rich.console import Console, RenderableType
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from polymoe.evidence.changes import Change
from polymoe.evidence.trends import interval
from polymoe.ranks.logs import RankLog, rank_log
from polymoe.report.overview import conclude
from polymoe.report.runs import RunData
from polymoe.run.evaluate.predictions import SHORTFALL_KEYS
from polymoe.run.evaluate.tasks import Scores, generation_scores
from polymoe.run.forecast.out_of_memory import TooLarge
from polymoe.run.output.callbacks import Callback, RunState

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


class RunConsole:
    """Every rank prints to its log, and rank 0 also to the terminal."""

    def __init__(self, log: RankLog, quiet: bool) -> None:
        self.log, self._console, self._log = log, plain_console(log.console), plain_console(log.file, width=120)
        self._console.quiet = quiet or log.rank > 0
        columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self.bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )

    def print(self, message: RenderableType) -> None:
        self._log.print(message, soft_wrap=isinstance(message, str))
        with suppress(OSError):  # a closed terminal
            self._console.print(message, soft_wrap=isinstance(message, str))

    def print_to_log(self, message: str) -> None:
        self._log.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        """It goes to standard error, for a command whose standard output may be JSON."""
        self.print_to_log(message)
        if not self._console.quiet:
            with suppress(OSError):
                plain_console(self.log.errors).print(message, soft_wrap=True)

    def print_progress(self, line: str) -> None:
        """A terminal has the bar instead."""
        (self._log if self._console.is_terminal else self).print(line)

    def print_from_signal_handler(self, message: str) -> None:
        """This avoids `print`, which the signal may have interrupted. The reader may be gone, too."""
        with suppress(OSError, AttributeError):
            os.write(self.log.errors.fileno(), f"\n{message}\n".encode())

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        """Lets prints that are meant for the user through. Those of other ranks stay in their logs."""
        with ExitStack() as stack:
            if self.log.rank == 0:
                stack.enter_context(self.log.uncaptured())
                if self.bar.live.is_started and not self._console.quiet:
                    above_bar: Any = FileProxy(self._console, self.log.console)
                    stack.enter_context(redirect_stdout(above_bar))
            yield

    @contextmanager
    def waiting(self, status: str | None = None) -> Iterator[None]:
        """On a terminal, shows the status, and lets other libraries show their downloads."""
        with ExitStack() as stack:
            if not self._console.quiet and (errors := plain_console(self.log.errors)).is_terminal:
                stack.enter_context(self.log.uncaptured())
                if status is not None:
                    stack.enter_context(errors.status(status))
            yield

    def track(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Shows the bar, or a line now and then, for steps that are not training."""
        started, last_line = time.monotonic(), -math.inf
        with self.bar:
            task = self.bar.add_task("", total=len(steps))
            for done, step in enumerate(steps, start=1):
                yield step
                left = _time_left((now := time.monotonic()) - started, done, len(steps) - done)
                self.bar.update(task, completed=done, description=left)
                if now - last_line > _SECONDS_BETWEEN_LINES:
                    last_line = now
                    self.print_progress(f"step {done}/{len(steps)}  {left}")

    def show_summary(self, summary: dict[str, Any], changes: Mapping[tuple[str, str], Change]) -> None:
        """`changes` are by task and score, since the first step."""
        self.bar.stop()
        tasks, cuts = summary["tasks"], _cut_columns(summary["tasks"])
        losses = number_table("Task", "Eval loss before", "After", "Change", "95% interval", *cuts)
        generated = number_table("Task", "Score", "Before", "After", "Change", "95% interval", *cuts)
        for name, task in tasks.items():
            losses.add_row(_name(name, task), *_change(task, changes.get((name, "loss"))), *_counts(task, cuts))
            for kind, score in task.get("scores", {}).items():
                change = _change(score, changes.get((name, kind)))
                generated.add_row(_name(name, task), Text(kind), *change, *_counts(task, cuts))
        self.print(losses)
        if generated.rows:
            self.print(generated)
        self.print(f"{summary['status'].capitalize()} at step {summary['step']}. The run is in {summary['output']}")

    def show_conclusions(self, run: RunData, report: Path) -> None:
        advice, findings, otherwise = conclude(run)
        lines = ["", "What to do next", *([] if advice else [otherwise])]
        for number, each in enumerate(advice, start=1):
            details = *each.evidence, f"{each.remedy} {each.code}".rstrip()
            lines += [f"{number}. {each.statement}", *(f"   {detail}" for detail in details)]
        lines += ["", "Findings", *(f"- {finding.text}" for finding in findings), "", f"The report is {report}"]
        self.print("\n".join(lines))


@contextmanager
def open_console(quiet: bool) -> Iterator[RunConsole]:
    """Every rank opens it. The log is kept aside until `console.log.move_to` gives it a place."""
    with rank_log() as log:
        console = RunConsole(log, quiet)
        try:
            yield console
        except TooLarge as error:
            if error.__cause__ is not None:  # the message leaves out where the allocation was, and PyTorch's figures
                with suppress(OSError):
                    traceback.print_exception(error.__cause__, file=log.file)
            raise
        finally:
            with suppress(OSError):
                console.bar.stop()


class TrainingProgress(Callback):
    """Shows a run's bar and its evaluations."""

    def __init__(self, console: RunConsole) -> None:
        self._console = console

    def on_start(self, run: RunState) -> None:
        self._task = self._console.bar.add_task("", total=run.config.train.last_step, completed=run.step)
        self._first_step, self._started, self._last_line = run.step, time.monotonic(), 0.0
        self._console.bar.start()

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        now, place = time.monotonic(), f"step {run.step}/{run.config.train.last_step}"
        if run.step == 0:
            self._started = now
        else:
            left = _time_left(now - self._started, run.step - self._first_step, run.config.train.last_step - run.step)
            saved = f"{share:.0%} saved by sharing  " if (share := metrics["train/saved_share"]) >= 0.01 else ""
            status = (
                f"loss {metrics['train/loss']:.4f}  {metrics['train/tokens_per_second']:,.0f} tokens/s  {saved}{left}"
            )
            self._console.bar.update(self._task, completed=run.step, description=status)
            if now - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = now
                self._console.print_progress(f"{place}  {status}")
        if "train/skipped" in metrics:
            self._console.print(f"{place}  skipped: the loss or its gradient is not finite")
        losses = [f"{name} {metrics[key]:.4f}" for name in run.config.tasks if (key := f"eval/loss/{name}") in metrics]
        if losses:
            self._console.print(f"{place}  eval loss: {'  '.join(losses)}")
        scores = [(*key.split("/", 2)[1:], value) for key, value in metrics.items() if key.startswith("eval/")]
        for kind in dict.fromkeys(score[0] for score in scores if score[0] != "loss"):
            values = [f"{score[1]} {score[2]:.4f}" for score in scores if score[0] == kind]
            self._console.print(f"{place}  {kind}: {'  '.join(values)}")


def _time_left(seconds: float, done: int, left: int) -> str:
    return f"{timedelta(seconds=round(seconds / done * left))} left"


def _name(name: str, task: dict[str, Any]) -> Text:
    return Text(name if task.get("trained", True) else f"{name} (not trained)")


def scores_table(scores: Scores) -> Table:
    kinds = dict.fromkeys(kind for score in scores.values() for kind in generation_scores(score))
    cuts = _cut_columns(scores)
    table = number_table("Task", "Eval loss", "Examples", "Target tokens", *kinds, *cuts)
    for name, score in scores.items():
        others = [*(_loss(score.get(kind)) for kind in kinds), *_counts(score, cuts)]
        table.add_row(Text(name), _loss(score["loss"]), f"{score['examples']:,}", f"{score['tokens']:,}", *others)
    return table


def _cut_columns(tasks: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Returns titles and keys for what a limit did to the eval examples, if it did anything."""
    columns = dict(zip(("Truncated", "Dropped"), SHORTFALL_KEYS, strict=True))
    return columns if any(task.get(key) for task in tasks.values() for key in columns.values()) else {}


def _counts(task: dict[str, Any], columns: dict[str, str]) -> list[str]:
    return [f"{task.get(key, 0):,}" for key in columns.values()]


def _change(pair: dict[str, Any], change: Change | None) -> tuple[str, str, str, str]:
    before, after = pair["before"], pair["after"]
    if before is None or after is None:
        return _loss(before), _loss(after), "-", "-"
    return change_cells((change or Change(before, after))._replace(before=before, after=after))


def change_cells(change: Change) -> tuple[str, str, str, str]:
    return _loss(change.before), _loss(change.after), f"{change.difference:+.4f}", interval(change).replace("−", "-")


def number_table(first: str, *number_columns: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in number_columns:
        table.add_column(title, justify="right")
    return table


def _loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
