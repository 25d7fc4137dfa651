"""`metrics.jsonl`: one line for each step, with flat keys."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from polymoe.errors import UserError
from polymoe.store.files import sync, to_json
from polymoe.store.outputs import is_metrics, require_free


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, metrics: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, **metrics}) + "\n")

    def line(self, step: int) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            return next((json.loads(line) for line in file if line.startswith(b'{"step": %d,' % step)), {})
        return {}

    def sync(self) -> None:
        sync(self.path)

    def rewind(self, last_step: int) -> int:
        """Drops what follows `last_step`, and a line torn by a crash. Those steps are about to be repeated.

        Returns the last step that is left, or -1.
        """
        if last_step < 0:
            require_free(self.path, is_metrics)
        self.path.touch()
        with self.path.open("r+b") as file:
            end, kept = 0, -1
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") or last_step < 0:
                    break
                try:
                    step = int(json.loads(line)["step"])
                except (ValueError, KeyError, TypeError):
                    raise UserError(f"{self.path}, line {number}: damaged. Repair or delete the line.") from None
                if step <= last_step:
                    end, kept = end + len(line), step
                if step >= last_step:
                    break
            file.truncate(end)
        return kept
