"""The page of a search."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from polymoe.monitor.phrases import count
from polymoe.report.colours import LINES
from polymoe.report.page import render_page
from polymoe.report.trials import Objective, Trial, ranked, table, unbeaten

_SCRIPTS = ("unpack", "elements", "lines", "search", "main")


def render_search(
    name: str,
    trials: Sequence[Trial],
    *,
    space: Sequence[str],
    objective: Objective,
    tasks: Sequence[str],
    importance: Mapping[str, Mapping[str, float]],
) -> str:
    """`importance` has each key's share, for those metrics of the objective that there are enough trials for."""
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
        front=unbeaten(trials, objective),
        importance=importance,
        headings=headings,
        rows=list(zip(trials, rows, strict=True)),
        failed=[trial for trial in trials if trial.error],
    )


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
