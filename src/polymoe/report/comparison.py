"""Compares several runs: each task's last eval scores in one table, and the settings in which they differ."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polymoe.evidence.changes import MIN_EXAMPLES, ExampleScores
from polymoe.evidence.trends import Trend, interval
from polymoe.evidence.wording import count, listing
from polymoe.report.runs import RunData

# The direction of a user's own metric is not known.
_SIGNS = {"loss": 1, "exact_match": -1}


class Cell(NamedTuple):
    value: float
    step: int
    is_watched: bool
    wins: bool


class Row(NamedTuple):
    task: str
    score: str
    cells: list[Cell | None]  # for each run; None if it lacks this score
    verdict: str

    @property
    def steps_differ(self) -> bool:
        return len({cell.step for cell in self.cells if cell}) > 1


def compare_scores(runs: Mapping[str, Sequence[Trend]]) -> list[Row]:
    """Each run comes by its name."""
    found: dict[tuple[str, str], dict[str, Trend]] = {}
    for run, of_run in runs.items():
        for trend in of_run:
            found.setdefault((trend.task, trend.name), {})[run] = trend
    tasks, rows = list(dict.fromkeys(task for task, _ in found)), []
    for task, name in sorted(found, key=lambda key: tasks.index(key[0])):
        trends = found[task, name]
        winners, verdict = _judge(name, trends)
        cells = {run: Cell(t.values[t.last], t.last, t.is_watched, run in winners) for run, t in trends.items()}
        rows.append(Row(task, name, [cells.get(run) for run in runs], verdict))
    return rows


def differences(runs: Sequence[RunData]) -> dict[str, list[str]]:
    """Returns each setting in which the runs differ, with every run's value. `auto` counts as what it came to."""
    configured, rows = [run for run in runs if run.settings], {}

    def add(key: str, values: Mapping[str, Any]) -> None:
        if any(value != next(iter(values.values())) for value in values.values()):
            rows[key] = ["–" if values.get(run.name) is None else str(values[run.name]) for run in runs]

    tasks = list(dict.fromkeys(task for run in configured for task in run.configured_tasks))
    for task in tasks:
        add(f"tasks.{task}", {run.name: _role(run, task) for run in configured})
    for key in dict.fromkeys(key for run in configured for key in run.settings if key not in ("output", "cache")):
        owner = max((task for task in tasks if key.startswith(f"tasks.{task}.")), key=len, default=None)
        # One row says that a run lacks a task. A row for each of that task's settings would bury the rest.
        having = [run for run in configured if owner is None or owner in run.configured_tasks]
        add(key, {run.name: run.settings.get(key) for run in having})
    return rows


def _role(run: RunData, task: str) -> str | None:
    return None if task not in run.configured_tasks else "watched" if task in run.watched else "trained"


def _judge(name: str, trends: Mapping[str, Trend]) -> tuple[set[str], str]:
    """Runs compete only with those that scored the same tokens of the same examples."""
    if len(trends) < 2:
        return set(), "Only one run has it."
    if name not in _SIGNS:
        return set(), "No winner: a metric of your own has no interval."
    fields: dict[str, dict[str, ExampleScores]] = {}
    broken, unpaired = [], []
    for run, trend in trends.items():
        if not math.isfinite(trend.values[trend.last]):
            broken.append(run)
        elif (scores := trend.examples.get(trend.last)) is None:
            unpaired.append(run)
        else:
            fields.setdefault(scores.digest, {})[run] = scores
    winners, sentences = set(), []
    for field in (field for field in fields.values() if len(field) > 1):
        among = f" among {listing(list(field), len(field))}" if len(field) < len(trends) else ""
        winner, sentence = _contest(name, field, among)
        sentences.append(sentence)
        if winner is not None:
            winners.add(winner)
            if name == "loss" and trends[winner].is_watched:
                sentences.append("The task is not trained there, so that may be only style.")
    sentences = sentences or ["No winner."]
    if len(fields) > 1:
        other = "eval examples or tokens" if name == "loss" else "eval examples or rules for answers"
        sentences.append(f"Runs with other {other} do not compare.")
    if unpaired:
        sentences.append(f"{listing(unpaired)} kept no scores of single examples.")
    if broken:
        sentences.append(f"It is not finite in {listing(broken)}.")
    return winners, " ".join(sentences)


def _contest(name: str, field: Mapping[str, ExampleScores], among: str) -> tuple[str | None, str]:
    """A winner is clearly ahead of every other run. The sentence gives the narrowest of those leads."""
    sign = _SIGNS[name]
    best, *others = sorted(field, key=lambda run: sign * field[run].mean)
    leads, examples = {run: field[run].change_to(field[best]) for run in others}, len(field[best].values)
    if not all(lead.has_interval for lead in leads.values()):
        return None, f"No winner{among}: an interval takes {MIN_EXAMPLES} eval examples, and there are {examples}."
    rival = max(others, key=lambda run: max(sign * leads[run].low, sign * leads[run].high))
    figures = f"{best} minus {rival}: {interval(leads[rival])}, on {count(examples, 'example')}."
    if not leads[rival].is_clear:
        return None, f"No clear winner{among}. {figures}"
    return best, f"{best} is {'lowest' if sign > 0 else 'highest'}{among}. {figures}"
