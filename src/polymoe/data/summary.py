"""What the model will see of each task, shown before training."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from polymoe.data.tasks import Task
from polymoe.data.token_store import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "⟦", "⟧"
_MAX_RUN_CHARS = 200
_MAX_RUNS = 6


def summarize(tasks: Sequence[Task], tokenizer: "PreTrainedTokenizerBase", by_epochs: bool = False) -> RenderableType:
    """With `by_epochs`, a task's share of the examples is its weight times its size, and otherwise its weight."""
    parts: list[RenderableType] = [
        _table(tasks, by_epochs),
        *(Text(f"{_printable(task.name)}: {remark}") for task in tasks for remark in _remarks(task)),
        Text(f"One example of each task, with {_OPEN}targets{_CLOSE} marked:"),
    ]
    for task in tasks:
        example = _marked((task.train or task.eval)[0], tokenizer)
        parts.append(Text.assemble("\n", (_printable(task.name), "bold"), ": ", example))
    return Group(*parts)


def _table(tasks: Sequence[Task], by_epochs: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Task", overflow="fold")
    for title in ("Train\nexamples", "Eval\nexamples", "Target\ntokens", "Share of\ntargets", "Truncated", "Dropped"):
        table.add_column(title, justify="right", overflow="fold")
    # Weights share out examples, so a task with long answers gets more of the loss than its weight suggests.
    rates = [task.weight * task.train.num_targets / (1 if by_epochs else max(len(task.train), 1)) for task in tasks]
    total = sum(rates)
    for task, rate in zip(tasks, rates, strict=True):
        table.add_row(
            Text(_printable(task.name)),
            f"{len(task.train):,}",
            f"{len(task.eval):,}",
            f"{(task.train or task.eval).num_targets:,}",
            f"{rate / total:.1%}" if rate else "-",
            f"{task.train.num_truncated + task.eval.num_truncated:,}",
            f"{task.train.num_dropped + task.eval.num_dropped:,}",
        )
    return table


def _remarks(task: Task) -> Iterator[str]:
    if task.num_overlapping:
        yield (
            f"{task.num_overlapping:,} of the {len(task.eval):,} eval examples have a prompt or a record that is also "
            "trained on, so their scores may flatter the model."
        )
    if task.num_withheld:
        yield f"training leaves out {task.num_withheld:,} of its examples, whose records other tasks hold out."
    if unseen := task.train.num_unseen_reasoning + task.eval.num_unseen_reasoning:
        turns = f"{unseen:,} earlier turn{'s' * (unseen > 1)}"
        yield f"the chat template leaves out the reasoning of {turns}, as it does at inference."


def _marked(example: Example, tokenizer: "PreTrainedTokenizerBase") -> Text:
    runs = []
    for is_target, run in groupby(zip(example.labels.tolist(), example.is_target, strict=True), lambda pair: pair[1]):
        text = str(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False))
        if len(text) > _MAX_RUN_CHARS:
            text = f"{text[: _MAX_RUN_CHARS // 2]} … {text[-_MAX_RUN_CHARS // 2 :]}"
        runs.append(Text(f"{_OPEN}{_printable(text)}{_CLOSE}", "green") if is_target else Text(_printable(text)))
    if len(runs) > _MAX_RUNS:
        runs[_MAX_RUNS - 2 : -2] = [Text(" … ")]
    return Text().join(runs)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
