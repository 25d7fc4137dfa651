"""The top of the page: what each run was, what it did to each task's loss and scores, and how runs differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polymoe.evidence.findings import Finding, count, findings, listing
from polymoe.report.runs import Curve, RunData

# A smaller relative change is called none. Training losses are on different examples at each end, so they need more.
_MIN_CHANGE = {"eval": 0.005, "training": 0.02}


class LossChange(NamedTuple):
    task: str | None  # None for all tasks together
    source: str  # "eval" or "training"
    before: float
    after: float

    @property
    def relative(self) -> float:
        """This is NaN if a loss is not finite, or the first is zero."""
        return (self.after - self.before) / abs(self.before) if self.before else math.nan

    @property
    def trend(self) -> str:
        if not math.isfinite(self.before + self.after):
            return "unknown"
        if abs(self.after - self.before) <= _MIN_CHANGE[self.source] * abs(self.before):
            return "same"
        return "better" if self.after < self.before else "worse"


class LossSummary(NamedTuple):
    changes: list[LossChange]
    shares: dict[str, float]  # of a step's targets, on average
    inspected: dict[str, float]


class ScoreChange(NamedTuple):
    task: str
    name: str
    before: float | None  # None if the run did not start with this score
    after: float | None  # None until it is evaluated after a step


def facts(run: RunData) -> list[str]:
    found = []
    if model := run.settings.get("model.path") or run.settings.get("model.config.model_type"):
        found.append(str(model))
    if rank := run.settings.get("model.lora.rank"):
        found.append(f"LoRA rank {rank}")
    found.append(_progress(run))
    if run.tasks:
        found.append(count(len(run.tasks), "task"))
    if run.diagnosis and run.diagnosis.layers:
        found.append(count(len(run.diagnosis.layers), "MoE layer"))
    return found


def all_findings(run: RunData, losses: LossSummary) -> list[Finding]:
    monitored = findings(run.diagnosis) if run.diagnosis else []
    notes = [*_untrained(run), *_gaps(run)]
    return [*loss_findings(losses), *monitored, *(Finding("note", text) for text in notes)]


def differences(runs: Sequence[RunData]) -> dict[str, list[str]]:
    """Returns each setting in which the runs differ, with every run's value."""
    configured = [run.settings for run in runs if run.settings]
    rows = {}
    for key in dict.fromkeys(key for settings in configured for key in settings if key not in ("output", "cache")):
        # The losses show which run lacks a task. A row for each of that task's settings would bury the rest.
        compared = [s for s in configured if key in s] if key.startswith("tasks.") else configured
        if any(settings.get(key) != compared[0].get(key) for settings in compared):
            rows[key] = [str(run.settings.get(key, "–")) for run in runs]
    return rows


def summarize_losses(run: RunData) -> LossSummary:
    changes = [change for task in run.tasks if (change := _change(run, task))]
    if not changes and (overall := _change(run, None)):
        changes = [overall]
    sums = {task: float(np.nansum(curve.values)) for task, curve in run.metrics.by_task("train/target_share").items()}
    total = sum(sums.values())
    inspected = {task: float(curve.values.mean()) for task, curve in run.metrics.by_task("inspect/loss").items()}
    return LossSummary(changes, {task: part / total for task, part in sums.items() if total}, inspected)


def summarize_scores(run: RunData) -> list[ScoreChange]:
    by_step = {
        key: dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
        for key, curve in run.metrics.curves.items()
        if key.startswith("eval/") and key.split("/")[1] != "loss"
    }
    # A run that was stopped between evaluations has its last one in the summary alone.
    for key, value in run.summary.scores.items() if run.summary else ():
        by_step.setdefault(key, {})[run.metrics.last_step] = value
    scores = []
    for key, values in by_step.items():
        name, _, task = key.removeprefix("eval/").partition("/")  # only a task's name may have a slash
        scores.append(ScoreChange(task, name, values.get(0), values[last] if (last := max(values)) else None))
    return scores


def lowest_losses(runs: Mapping[str, LossSummary]) -> str | None:
    """Says which run ended lowest, on the tasks that several runs evaluated."""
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


def loss_findings(losses: LossSummary) -> Iterator[Finding]:
    for source in _MIN_CHANGE:
        yield from _trends([change for change in losses.changes if change.source == source], source)
    if len(losses.shares) > 1:
        yield Finding("targets", _shares(losses.shares))
    if losses.inspected:
        ranked = sorted(losses.inspected.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf))
        figures = listing([f"{loss(value)} on {task}" for task, value in ranked])
        yield Finding("loss", f"No weight was changed. The mean loss, highest first, is {figures}.")


def loss(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".removesuffix(".").replace("-", "−")


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def signed(value: float, spec: str = ".2f") -> str:
    return f"{value:+{spec}}".replace("-", "−") if math.isfinite(value) else "–"


def _change(run: RunData, task: str | None) -> LossChange | None:
    suffix, nothing = "" if task is None else f"/{task}", Curve(np.empty(0), np.empty(0))
    evaluated, trained = (run.metrics.curves.get(f"{stage}/loss{suffix}", nothing) for stage in ("eval", "train"))
    values = evaluated.values.tolist()
    # A run that was stopped between evaluations has its last one in the summary alone.
    if values and run.summary and task in run.summary.losses and evaluated.steps[-1] != run.metrics.last_step:
        values.append(run.summary.losses[task])
    if len(values) > 1:
        return LossChange(task, "eval", values[0], values[-1])
    if len(trained.values) > 1:
        tenth = max(len(trained.values) // 10, 1)
        return LossChange(task, "training", _mean(trained.values[:tenth]), _mean(trained.values[-tenth:]))
    return None


def _mean(values: np.ndarray) -> float:
    """A few skipped steps do not spoil it."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else math.nan


def _trends(changes: list[LossChange], source: str) -> Iterator[Finding]:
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


def _figures(change: LossChange) -> str:
    return f"({loss(change.before)} to {loss(change.after)})"


def _shares(shares: dict[str, float]) -> str:
    ranked = [f"{task} {percent(share)}" for task, share in sorted(shares.items(), key=lambda item: -item[1])]
    if len(ranked) > 6:
        ranked = [*ranked[:3], f"and so on down to {ranked[-1]}"]
    return f"Shares of the targets, and so of the training loss: {', '.join(ranked)}."


def _progress(run: RunData) -> str:
    step, planned = run.metrics.last_step, run.planned_steps
    if run.is_inspection:
        return "inspected without training"
    if step is None:
        return "no step recorded yet"
    if run.summary:
        return f"{run.summary.status} at step {step:,}"
    if isinstance(planned, int) and step < planned:
        return f"unfinished, at step {step:,} of {planned:,}"
    return count(step, "step")


def _untrained(run: RunData) -> Iterator[str]:
    if watched := run.watched:
        names = f"{listing(watched)} {'is' if len(watched) == 1 else 'are'} not trained, only watched."
        if run.is_inspection:
            yield f"{names} The gradients of such a task are those of its eval examples."
        else:
            yield f"{names} Such a task has no gradients, and no say in the choice of the best checkpoint."


def _gaps(run: RunData) -> Iterator[str]:
    """Explains why parts of the page are missing."""
    if run.diagnosis is None:
        yield (
            "This run has no monitor data, so its tasks cannot be compared. The monitor was off, or the run has no "
            "checkpoint yet."
        )
        return
    if len(run.diagnosis.tasks) == 1:
        trains = " that trains" if run.watched else ""
        yield f"There is only one task{trains}, so there is no conflict or divergence to show."
    if not run.diagnosis.routing[None].layers:
        yield "No choices of experts were recorded, so there is no routing or load to show."
    if not run.is_inspection and (run.monitor_step or 0) < (run.metrics.last_step or 0):
        yield f"The comparisons of tasks were last saved at step {run.monitor_step:,}. Later steps are not in them."
