"""What the model will see of each task, shown before training."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from polymoe.data.tasks import Task
from polymoe.data.token_store import Example, TokenStore

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "⟦", "⟧"
_MAX_PART_CHARS = 200
_MAX_RUN_CHARS = 1000
_MAX_RUNS = 6
_COMPARED = 8  # examples, to find what they all open with


class _Run(NamedTuple):
    """Neighbouring tokens that are all targets, or of which none is."""

    is_target: bool
    text: str


def summarize(tasks: Sequence[Task], tokenizer: "PreTrainedTokenizerBase", by_epochs: bool = False) -> RenderableType:
    """With `by_epochs`, a task's share of the examples is its weight times its size, and otherwise its weight."""
    parts: list[RenderableType] = [
        _counts(tasks, by_epochs),
        _lengths(tasks),
        *(Text(f"{_printable(task.name)}: {remark}") for task in tasks for remark in _remarks(task)),
        Text(f"One example of each task, with {_OPEN}targets{_CLOSE} marked:"),
    ]
    for task in tasks:
        example = _marked(task.train or task.eval, tokenizer)
        parts.append(Text.assemble("\n", (_printable(task.name), "bold"), ": ", example))
    return Group(*parts)


def _table(*columns: str, title: str | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left")
    table.add_column("Task", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def _counts(tasks: Sequence[Task], by_epochs: bool) -> Table:
    table = _table("Train\nexamples", "Eval\nexamples", "Target\ntokens", "Share of\ntargets", "Truncated", "Dropped")
    # Weights share out examples, so a task with long answers gets more of the loss than its weight suggests.
    rates = [task.weight * task.train.num_targets / (1 if by_epochs else max(len(task.train), 1)) for task in tasks]
    total = sum(rates)
    for task, rate in zip(tasks, rates, strict=True):
        table.add_row(
            Text(_printable(task.name)),
            "watched" if task.is_watched else f"{len(task.train):,}",
            f"{len(task.eval):,}",
            f"{(task.train or task.eval).num_targets:,}",
            f"{rate / total:.1%}" if rate else "-",
            f"{task.train.num_truncated + task.eval.num_truncated:,}",
            f"{task.train.num_dropped + task.eval.num_dropped:,}",
        )
    return table


def _lengths(tasks: Sequence[Task]) -> Table:
    """Eval examples count too, since they need the memory and the context as well."""
    table = _table("Shortest", "Median", "95th percentile", "Longest", title="Length of an example, in tokens")
    for task in tasks:
        lengths = np.concatenate([task.train.lengths, task.eval.lengths])
        marks = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf")
        table.add_row(Text(_printable(task.name)), *(f"{int(mark):,}" for mark in marks))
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


def _marked(examples: TokenStore, tokenizer: "PreTrainedTokenizerBase") -> Text:
    """Each turn of the first example is shortened by itself, and so is the opening that it shares with the others.

    Otherwise a long system prompt or instruction would crowd out the example's own text.
    """
    shown = _runs(examples[0], tokenizer)
    openings = [shown[0].text, *(_runs(other, tokenizer)[0].text for other in examples.spread(_COMPARED))]
    shared = len(commonprefix(openings))  # noqa: RUF071
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    runs = []
    for index, (is_target, text) in enumerate(shown):
        cuts = {0, len(text), 0 if index else shared}
        for name in special:
            if name in text:
                cuts.update(edge for found in re.finditer(re.escape(name), text) for edge in found.span())
        parts = (_shortened(text[start:end], _MAX_PART_CHARS) for start, end in pairwise(sorted(cuts)))
        text = _printable(_shortened("".join(parts), _MAX_RUN_CHARS))
        runs.append(Text(f"{_OPEN}{text}{_CLOSE}", "green") if is_target else Text(text))
    if len(runs) > _MAX_RUNS:
        runs[_MAX_RUNS - 2 : -2] = [Text(" … ")]
    return Text().join(runs)


def _runs(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[_Run]:
    runs = groupby(zip(example.labels.tolist(), example.is_target, strict=True), lambda pair: pair[1])
    return [
        _Run(is_target, str(tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)))
        for is_target, run in runs
    ]


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
