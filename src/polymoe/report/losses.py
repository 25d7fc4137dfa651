"""What a run did to each task's loss."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from polymoe.monitor.findings import Finding
from polymoe.monitor.phrases import listing
from polymoe.report.metrics import Curve
from polymoe.report.source import Run
from polymoe.report.wording import loss, percent

# A smaller relative change is called none. Training losses are on different examples at each end, so they need more.
_MIN_CHANGE = {"eval": 0.005, "training": 0.02}


class Change(NamedTuple):
    task: str | None  # None for all tasks together
    source: str  # "eval" or "training"
    before: float
    after: float

    @property
    def relative(self) -> float:
        """NaN if a loss is not finite, or the first is zero."""
        return (self.after - self.before) / abs(self.before) if self.before else math.nan

    @property
    def trend(self) -> str:
        if not math.isfinite(self.before + self.after):
            return "unknown"
        if abs(self.after - self.before) <= _MIN_CHANGE[self.source] * abs(self.before):
            return "same"
        return "better" if self.after < self.before else "worse"


class Losses(NamedTuple):
    changes: list[Change]
    shares: dict[str, float]  # of a step's targets, on average
    inspected: dict[str, float]


def summarize_losses(run: Run) -> Losses:
    changes = [change for task in run.tasks if (change := _change(run, task))]
    if not changes and (overall := _change(run, None)):
        changes = [overall]
    sums = {task: float(np.nansum(curve.values)) for task, curve in run.metrics.by_task("train/target_share").items()}
    total = sum(sums.values())
    inspected = {task: float(curve.values.mean()) for task, curve in run.metrics.by_task("inspect/loss").items()}
    return Losses(changes, {task: part / total for task, part in sums.items() if total}, inspected)


def _change(run: Run, task: str | None) -> Change | None:
    suffix, nothing = "" if task is None else f"/{task}", Curve(np.empty(0), np.empty(0))
    evaluated, trained = (run.metrics.curves.get(f"{stage}/loss{suffix}", nothing) for stage in ("eval", "train"))
    values = evaluated.values.tolist()
    # A run that was stopped between evaluations has its last one in the summary alone.
    if values and run.ending and task in run.ending.losses and evaluated.steps[-1] != run.metrics.last_step:
        values.append(run.ending.losses[task])
    if len(values) > 1:
        return Change(task, "eval", values[0], values[-1])
    if len(trained.values) > 1:
        tenth = max(len(trained.values) // 10, 1)
        return Change(task, "training", _mean(trained.values[:tenth]), _mean(trained.values[-tenth:]))
    return None


def _mean(values: np.ndarray) -> float:
    """A few skipped steps do not spoil it."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else math.nan


def loss_findings(losses: Losses) -> Iterator[Finding]:
    for source in _MIN_CHANGE:
        yield from _trends([change for change in losses.changes if change.source == source], source)
    if len(losses.shares) > 1:
        yield Finding("targets", _shares(losses.shares))
    if losses.inspected:
        ranked = sorted(losses.inspected.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf))
        figures = listing([f"{loss(value)} on {task}" for task, value in ranked])
        yield Finding("loss", f"No weight was changed. The mean loss, highest first, is {figures}.")


def _trends(changes: list[Change], source: str) -> Iterator[Finding]:
    for trend, topic, verb in (
        ("unknown", "worse", "was not finite"),
        ("worse", "worse", "rose"),
        ("better", "better", "fell"),
        ("same", "loss", "hardly moved"),
    ):
        found = sorted((c for c in changes if c.trend == trend), key=lambda c: -np.nan_to_num(abs(c.relative)))
        if not found:
            continue
        if found[0].task is None:
            yield Finding(topic, f"The {source} loss {verb} {_figures(found[0])}.")
            continue
        which = f"all {len(found)} tasks" if len(found) == len(changes) else f"{len(found)} of {len(changes)} tasks"
        names = listing([f"{change.task} {_figures(change)}" for change in found])
        yield Finding(topic, f"The {source} loss {verb} on {f'{which}: ' if len(changes) > 1 else ''}{names}.")


def _figures(change: Change) -> str:
    return f"({loss(change.before)} to {loss(change.after)})"


def _shares(shares: dict[str, float]) -> str:
    ranked = [f"{task} {percent(share)}" for task, share in sorted(shares.items(), key=lambda item: -item[1])]
    if len(ranked) > 6:
        ranked = [*ranked[:3], f"and so on down to {ranked[-1]}"]
    return f"Shares of the targets, and so of the training loss: {', '.join(ranked)}."


def lowest_losses(runs: Mapping[str, Losses]) -> str | None:
    """Which run ended lowest, on the tasks that several runs evaluated."""
    finals: dict[str, dict[str, float]] = {}
    for name, losses in runs.items():
        for change in losses.changes:
            if change.task is not None and change.source == "eval":
                finals.setdefault(change.task, {})[name] = change.after if math.isfinite(change.after) else math.inf
    wins: dict[str, list[str]] = {}
    ties: list[str] = []
    for task, by_run in finals.items():
        if len(by_run) > 1:
            best, second = sorted(by_run, key=by_run.__getitem__)[:2]
            is_clear = by_run[second] - by_run[best] > _MIN_CHANGE["eval"] * abs(by_run[best])
            (wins.setdefault(best, []) if is_clear else ties).append(task)
    sentences = [f"{name} ends with the lowest eval loss on {listing(tasks)}." for name, tasks in wins.items()]
    if ties:
        sentences.append(f"No run ends clearly lowest on {listing(ties)}.")
    return " ".join(sentences) or None
