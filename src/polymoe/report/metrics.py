"""`metrics.jsonl` as one curve for each key."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json  # several times as fast as `json`, and a long run has hundreds of megabytes

from polymoe.errors import UserError
from polymoe.monitor.evidence import Array

MAX_POINTS = 200
_CHUNK_LINES = 2_000
# The file has null for whatever is not finite, which leaves infinity free to mark a key that a line lacks.
_ABSENT = np.inf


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


class Metrics(NamedTuple):
    curves: dict[str, Curve]
    last_step: int | None

    def by_task(self, key: str) -> dict[str, Curve]:
        prefix = f"{key}/"
        return {name.removeprefix(prefix): curve for name, curve in self.curves.items() if name.startswith(prefix)}


def read_metrics(path: Path, prefixes: tuple[str, ...]) -> Metrics:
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
    return Metrics(curves, last_step)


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
