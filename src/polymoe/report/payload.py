"""All the data that the page's scripts draw from, within a budget of bytes."""

import json
from collections.abc import Sequence
from typing import Any

from polymoe.monitor.intervals import VERDICTS
from polymoe.report.colours import LINES, SCALES
from polymoe.report.gradients import gradient_data
from polymoe.report.routing import routing_data
from polymoe.report.source import LOSS_KEYS, MONITOR_KEYS, Run

# This leaves room for the rest of the page under 10 MB.
MAX_BYTES = 9_700_000
# What large runs go without, first to last.
_DETAILS = {
    "expertIntervals": "intervals on the map of single experts",
    "periods": "conflict over time for all groups but the first",
    "expertPairs": "the map of single experts for each pair",
    "longerWindows": "all routing windows but the shortest",
}


def build_payload(runs: Sequence[Run]) -> dict[str, Any]:
    data = [_run_data(run) for run in runs]
    _trim(data)
    return {"runs": data, "verdicts": VERDICTS, "scales": SCALES, "lines": LINES}


def _run_data(run: Run) -> dict[str, Any]:
    data: dict[str, Any] = {"name": run.name, "tasks": run.tasks, "curves": {}, "leftOut": []}
    for key, curve in run.metrics.curves.items():
        if key.startswith((*LOSS_KEYS, *MONITOR_KEYS)) and not run.is_inspection:
            # Evaluations have no sampling noise to average out, and their ends must match "before and after".
            steps, values = curve.sampled() if key.startswith("eval/") else curve.averaged()
            if len(steps):
                data["curves"][key] = {"x": steps.astype(int).tolist(), "y": [float(f"{y:.4g}") for y in values]}
    if run.diagnosis:
        data["monitored"] = run.diagnosis.tasks
        data |= gradient_data(run.diagnosis, over_time=not run.is_inspection) | routing_data(run.diagnosis)
    return data


def _trim(runs: list[dict[str, Any]]) -> None:
    excess = _size(runs) - MAX_BYTES
    for key, description in _DETAILS.items():
        for size, index in sorted(((_size(run[key]), i) for i, run in enumerate(runs) if key in run), reverse=True):
            # A small run beside a large one keeps what costs next to nothing.
            if excess > 0 and size > MAX_BYTES // 1000:
                del runs[index][key]
                runs[index]["leftOut"].append(description)
                excess -= size


def to_script_text(value: Any) -> str:
    """JSON that no name can break out of: without "<" there is no "</script>" or "<!--"."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _size(value: Any) -> int:
    return len(to_script_text(value))
