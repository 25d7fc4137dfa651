"""Reads a run folder's config, metrics, summary and monitor data, without its lock."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json  # several times as fast as `json`, and a long run has hundreds of megabytes

from polymoe.config.yaml_text import parse_yaml
from polymoe.errors import UserError
from polymoe.evidence.diagnosis import Diagnosis, diagnose
from polymoe.evidence.evaluations import Evaluations, comparable, read_evaluations
from polymoe.evidence.history import History
from polymoe.evidence.sums import Array
from polymoe.evidence.trends import Trend
from polymoe.store.folder import RunFolder
from polymoe.store.versioned import read_versioned

MAX_POINTS = 200
_CHUNK_LINES = 2_000
# The file has null for whatever is not finite, which leaves infinity free to mark a key that a line lacks.
_ABSENT = np.inf

LOSS_KEYS = ("train/loss", "eval/loss")
MONITOR_KEYS = ("routing/", "monitor/grad_norm/", "balance/")
_KEYS = (*LOSS_KEYS, *MONITOR_KEYS, "train/target_share/", "inspect/loss/", "inspect/tokens", "eval/")


class Curve(NamedTuple):
    """The steps that have the key. A value that was not finite is NaN."""

    steps: Array
    values: Array

    def finite(self) -> "Curve":
        keep = np.isfinite(self.values)
        return Curve(self.steps[keep], self.values[keep])

    def averaged(self) -> "Curve":
        """Means of neighbours, each placed at its middle step."""
        steps, values = self.finite()
        if len(steps) <= MAX_POINTS:
            return Curve(steps, values)
        bounds = np.arange(MAX_POINTS + 1) * len(steps) // MAX_POINTS
        return Curve(steps[(bounds[:-1] + bounds[1:]) // 2], np.add.reduceat(values, bounds[:-1]) / np.diff(bounds))

    def sampled(self) -> "Curve":
        """Evenly spaced values, with the first and the last."""
        steps, values = self.finite()
        keep = np.linspace(0, len(steps) - 1, min(len(steps), MAX_POINTS)).round().astype(int)
        return Curve(steps[keep], values[keep])


class MetricCurves(NamedTuple):
    curves: dict[str, Curve]
    last_step: int | None

    def by_task(self, key: str) -> dict[str, Curve]:
        prefix = f"{key}/"
        return {name.removeprefix(prefix): curve for name, curve in self.curves.items() if name.startswith(prefix)}


class RunSummary(NamedTuple):
    status: str
    scores: dict[str, float]  # on the eval examples at the last step, by their keys in the metrics
    restarted: set[str]  # the tasks whose first eval examples were others than their last
    best_step: int | None


@dataclass(frozen=True, eq=False)
class RunData:
    name: str
    settings: dict[str, Any]  # the config by dotted key, with what each `auto` and each default came to
    metrics: MetricCurves
    summary: RunSummary | None  # None while the run goes on, after a crash, and where no summary is written
    is_inspection: bool
    diagnosis: Diagnosis | None
    monitor_step: int | None
    planned_steps: int | None = None
    configured_tasks: Sequence[str] = ()
    evaluations: Evaluations = field(default_factory=dict)
    can_go_on: bool = False  # a search fixes its trials' length, and removes most of their checkpoints

    def has_source(self, task: str, side: str) -> bool:
        return any(f"tasks.{task}.{side}{end}" in self.settings for end in ("", ".hub"))

    @cached_property
    def watched(self) -> list[str]:
        """Returns the tasks that the config does not train."""
        tasks = self.configured_tasks
        return [task for task in tasks if self.has_source(task, "eval") and not self.has_source(task, "train")]

    @cached_property
    def tasks(self) -> list[str]:
        logged = [task for key in ("eval/loss", "train/loss", "inspect/loss") for task in self.metrics.by_task(key)]
        return list(dict.fromkeys([*(self.diagnosis.tasks if self.diagnosis else ()), *logged]))

    @cached_property
    def shares(self) -> dict[str, float]:
        """Returns each task's share of a step's targets, on average."""
        sums = {task: np.nansum(curve.values) for task, curve in self.metrics.by_task("train/target_share").items()}
        return {task: float(part / total) for task, part in sums.items()} if (total := sum(sums.values())) else {}

    @cached_property
    def trends(self) -> list[Trend]:
        """Returns one for each eval score of each task."""
        keys = dict.fromkeys([*self.metrics.curves, *(self.summary.scores if self.summary else ())])
        # Only a task's name may have a slash.
        parts = (key.split("/", 2) for key in keys if key.startswith("eval/") and key.count("/") > 1)
        return [trend for _, name, task in parts if (trend := self.trend(name, task))]

    def trend(self, name: str, task: str | None) -> Trend | None:
        """Without a task, it is that of the mean over the tasks."""
        key = f"eval/{name}" if task is None else f"eval/{name}/{task}"
        curve = self.metrics.curves.get(key)
        values = dict(zip(curve.steps.astype(int).tolist(), curve.values.tolist(), strict=True)) if curve else {}
        # A run that was stopped between evaluations has its last one in the summary alone.
        if self.summary and key in self.summary.scores and (curve or name != "loss"):
            values.setdefault(self.metrics.last_step or 0, self.summary.scores[key])
        if not values:
            return None
        task = task or ""
        examples = comparable(self.evaluations, task, name)
        is_cut = any(name in each.get(task, {}) for step, each in self.evaluations.items() if step not in examples)
        if is_cut or (self.summary and task in self.summary.restarted):
            start = min([*examples, max(values)])
            values = {step: value for step, value in values.items() if step >= start}
        # An earlier release that resumes the run repeats steps, and leaves their files as they are.
        examples = {s: each for s, each in examples.items() if math.isclose(each.mean, values.get(s, math.nan))}
        return Trend(task, name, values, examples, task in self.watched)


def read_runs(paths: Sequence[Path]) -> list[RunData]:
    """A folder that is given twice counts once."""
    folders = {path.resolve(): RunFolder(path) for path in paths}
    for folder in folders.values():
        folder.manifest()
    return [_read(folder, name) for folder, name in zip(folders.values(), _names(list(folders)), strict=True)]


def run_of_monitor(history: History, name: str) -> RunData:
    return RunData(name, {}, MetricCurves({}, history.step), None, False, diagnose(history), history.step)


def read_metrics(path: Path, prefixes: tuple[str, ...]) -> MetricCurves:
    """Keeps the keys that start with one of `prefixes`. A run that has yet to write the file has no curves."""
    parts: dict[str, list[Curve]] = defaultdict(list)
    records, lines_read, last_step = _records(path), 0, None
    while chunk := list(islice(records, _CHUNK_LINES)):
        merged: dict[str, Any] = {}
        for record in chunk:
            merged |= record
        keys = ["step", *(key for key in merged if key.startswith(prefixes))]
        table = np.empty((len(chunk), len(keys)))
        for row, record in enumerate(chunk):
            try:
                table[row] = list(map(record.get, keys, repeat(_ABSENT)))
            except (TypeError, ValueError, OverflowError):
                raise _damaged(path, lines_read + row + 1) from None
        for key, values in zip(keys[1:], table.T[1:], strict=True):
            present = values != _ABSENT
            parts[key].append(Curve(table[present, 0], values[present]))
        lines_read, last_step = lines_read + len(chunk), chunk[-1]["step"]
    curves = {key: Curve(*map(np.concatenate, zip(*pieces, strict=True))) for key, pieces in parts.items()}
    return MetricCurves(curves, last_step)


def _names(paths: list[Path]) -> list[str]:
    """Each name is the shortest end of its path that no other path has."""

    def name(path: Path) -> str:
        # An inspection's name says only which weights it was of.
        length = 3 if path.parent == RunFolder(path.parent.parent).inspection else 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        return Path(*path.parts[-length:]).as_posix()

    return [name(path) for path in paths]


def _read(folder: RunFolder, name: str) -> RunData:
    try:
        # Before the metrics, so that in a live run it is never ahead of them.
        history = _history(folder)
        metrics = read_metrics(folder.metrics.path, _KEYS)
        config, summary = _config(folder.config), _summary(folder.summary, metrics.last_step)
        evaluations = {s: each for s, each in read_evaluations(folder).items() if s <= (metrics.last_step or 0)}
    except OSError as error:
        raise UserError(f"{error.filename or folder.path}: cannot be read ({error.strerror}).") from None
    is_inspection = bool(metrics.by_task("inspect/loss"))
    diagnosis = diagnose(history) if history else None
    if diagnosis and is_inspection:
        diagnosis = diagnosis.without_windows()
    manifest, settings = folder.manifest(), dict(_flatten(config, ""))
    for key, value in _flatten(manifest.get("defaults", {}) if config else {}, ""):
        # A length in epochs has no default of steps.
        if settings.get(key, "auto") == "auto" and key != "train.steps":
            settings[key] = value
    return RunData(
        name,
        settings,
        metrics,
        summary,
        is_inspection,
        diagnosis,
        monitor_step=history.step if history else None,
        planned_steps=manifest.get("steps", settings.get("train.steps")),
        configured_tasks=list(map(str, config.get("tasks") or ())),
        evaluations=evaluations,
        can_go_on=folder.checkpoints.path(metrics.last_step or 0).exists() and not folder.is_trial(),
    )


def _history(folder: RunFolder) -> History | None:
    def load() -> History | None:
        path = folder.monitor_file()
        return History.load(path) if path else None

    # A live run may prune a checkpoint between our finding it and reading it. By then there is a newer one.
    try:
        return load() or load()
    except (FileNotFoundError, UserError):
        return load()


def _config(path: Path) -> dict[str, Any]:
    """The config is not validated, since another release may have written it."""
    if not path.exists():
        return {}
    config = parse_yaml(path.read_text(encoding="utf-8", errors="replace"), str(path))
    if not isinstance(config, dict):
        raise UserError(f"{path}: damaged. Restore it from a copy.")
    return config


def _flatten(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", json.loads(json.dumps(value, default=str))  # forgets how numbers were spelled


def _summary(path: Path, last_step: int | None) -> RunSummary | None:
    if not path.exists():
        return None
    fix = "Delete it: the report can do without."
    summary = read_versioned(path, fix)
    try:
        if summary["step"] != last_step:  # left by an earlier stop
            return None
        tasks = summary["tasks"].items()
        scores = {f"eval/{key}/{name}": score for name, task in tasks for key, score in task.get("scores", {}).items()}
        scores |= {f"eval/loss/{name}": task for name, task in tasks}
        restarted = {name for name, task in tasks if task["before"] is None}
        return RunSummary(str(summary["status"]), _final_values(scores), restarted, summary.get("best_step"))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path}: damaged. {fix}") from None


def _final_values(pairs: dict[str, Any]) -> dict[str, float]:
    return {name: float("nan" if pair["after"] is None else pair["after"]) for name, pair in pairs.items()}


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):  # being written, or torn by a crash
                return
            try:
                record = from_json(line)
            except ValueError:
                raise _damaged(path, number) from None
            if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                raise _damaged(path, number)
            yield record


def _damaged(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: damaged. Repair or delete the line.")
