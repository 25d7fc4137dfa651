"""The trials of a search as they are shown: their order, their table and their page."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from polymoe.evidence.evaluations import read_evaluations
from polymoe.evidence.trends import Trend
from polymoe.evidence.wording import count
from polymoe.report.comparison import Row, compare_scores
from polymoe.report.figures import LINES
from polymoe.report.page import render_page
from polymoe.store.folder import RunFolder

Objective = Mapping[str, str]  # "min" or "max" for each metric
State = Literal["running", "finished", "pruned", "failed"]

# A study stores only the text of an error, and torch has no exception type for a failed allocation on the CPU.
_OUT_OF_MEMORY = ("MemoryError", "out of memory", "allocate memory", "std::bad_alloc", "running low on memory")

_SCRIPTS = ("unpack", "elements", "choices", "lines", "search", "main")


@dataclass(frozen=True)
class Trial:
    number: int
    state: State
    values: dict[str, Any]  # by the space's keys
    step: int
    metrics: dict[str, float]  # the latest of the objective and of each task's eval loss
    curve: dict[int, float]  # a single objective, at each evaluation
    error: str

    @property
    def status(self) -> str:
        if any(sign in self.error for sign in _OUT_OF_MEMORY):
            return "out of memory"
        return "killed (out of memory?)" if "killed by signal 9" in self.error else self.state

    def costs(self, objective: Objective) -> list[float]:
        """Lower is better."""
        signed = [self.metrics.get(key, math.nan) * (1 if way == "min" else -1) for key, way in objective.items()]
        return [cost if math.isfinite(cost) else math.inf for cost in signed]

    def describe(self) -> str:
        return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.values.items())


def render_search(
    name: str,
    trials: Sequence[Trial],
    *,
    space: Sequence[str],
    objective: Objective,
    tasks: Sequence[str],
    watched: Sequence[str],
    importance: Mapping[str, Mapping[str, float]],
    leaders: Mapping[int, RunFolder],
) -> str:
    """`importance` has each key's share, for those metrics of the objective that there are enough trials for.

    `leaders` has the folders of the two best trials, by their numbers.
    """
    best = next(iter(ranked(trials, objective)), None)
    headings, *rows = table(trials, space, list(dict.fromkeys([*objective, *(f"eval/loss/{task}" for task in tasks)])))
    data = {
        "name": name,
        "tasks": list(tasks),
        "objective": list(objective.items()),
        "best": best and best.number,
        "trials": [_trial_data(trial) for trial in trials if trial.state in ("finished", "pruned")],
    }
    states = Counter(trial.state for trial in trials)
    return render_page(
        "search.html",
        _SCRIPTS,
        {"runs": [data], "verdicts": [], "lines": LINES},
        title=name,
        several=False,
        facts=[
            f"Search of {count(len(trials), 'trial')}",
            *(f"{number} {state}" for state, number in states.items()),
            count(sum(trial.step for trial in trials), "step"),
        ],
        objective=objective,
        best=best,
        leads=_leads(leaders, watched),
        front=unbeaten(trials, objective),
        importance=importance,
        headings=headings,
        rows=list(zip(trials, rows, strict=True)),
        failed=[trial for trial in trials if trial.error],
    )


def ranked(trials: Sequence[Trial], objective: Objective) -> list[Trial]:
    """Returns the finished trials, best first. Later metrics of the objective only break ties."""
    return sorted((trial for trial in trials if trial.state == "finished"), key=lambda trial: trial.costs(objective))


def unbeaten(trials: Sequence[Trial], objective: Objective) -> set[int]:
    """Returns the trial numbers of the Pareto front."""
    costs = {trial.number: trial.costs(objective) for trial in ranked(trials, objective)}
    return {
        number
        for number, cost in costs.items()
        if not any(other != cost and all(a <= b for a, b in zip(other, cost, strict=True)) for other in costs.values())
    }


def table(trials: Sequence[Trial], space: Sequence[str], metrics: Sequence[str]) -> list[list[str]]:
    """Returns the headings, then a row for each trial."""
    return [["Trial", "State", "Step", *metrics, *space]] + [
        [
            str(trial.number),
            trial.status,
            str(trial.step),
            *(f"{trial.metrics[key]:.5g}" if key in trial.metrics else "-" for key in metrics),
            *(_short(trial.values[key]) for key in space),
        ]
        for trial in trials
    ]


def _leads(leaders: Mapping[int, RunFolder], watched: Sequence[str]) -> list[Row]:
    """A trial that ran on another machine, or under an earlier release, has no scores here."""
    trends = {
        f"trial {number}": [
            Trend(task, name, {step: scores.mean}, {step: scores}, task in watched)
            for task, by_name in stored[step].items()
            for name, scores in by_name.items()
        ]
        for number, folder in leaders.items()
        if (stored := read_evaluations(folder)) and (step := max(stored))
    }
    return compare_scores(trends) if len(trends) > 1 else []


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _trial_data(trial: Trial) -> dict[str, Any]:
    curve = {step: value for step, value in sorted(trial.curve.items()) if math.isfinite(value)}
    return {
        "number": trial.number,
        "pruned": trial.state == "pruned",
        "step": trial.step,
        "values": trial.describe(),
        "metrics": {key: value for key, value in trial.metrics.items() if math.isfinite(value)},
        "curve": {"x": list(curve), "y": list(curve.values())},
    }
