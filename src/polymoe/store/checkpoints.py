"""The `checkpoints` folder: which ones exist, adding one atomically, and which to keep."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymoe.errors import UserError
from polymoe.store.files import UNFINISHED, atomic, discard, read_versioned, write_versioned

_NAME = re.compile(r"step-(\d+)")
_RECORD = "checkpoint.json"
MONITOR_FILE = "monitor.npz"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    eval_loss: float | None
    sizes: dict[str, int]
    state: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        record = read_versioned(path / _RECORD, delete_advice(path))
        return cls(path, record["step"], record["eval_loss"], record["sizes"], record["state"])

    def verify(self) -> None:
        for name, size in self.sizes.items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                raise UserError(
                    f"{file}: missing or not the {size:,} bytes that were saved. {delete_advice(self.path)}"
                )


def delete_advice(checkpoint: Path) -> str:
    return f"Restore it from a copy, or delete {checkpoint} to use an earlier checkpoint."


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        found = [Checkpoint.read(path) for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name)]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        evaluated = [checkpoint for checkpoint in self.all() if checkpoint.eval_loss is not None]
        return min(evaluated, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)

    def add(self, step: int, eval_loss: float | None, state: dict[str, Any], write: Callable[[Path], None]) -> Path:
        """`write` puts the tensors into the folder that it is given."""
        self.folder.mkdir(exist_ok=True)
        path = self.folder / f"step-{step:08d}"
        with atomic(path) as draft:
            draft.mkdir()
            write(draft)
            sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
            write_versioned(draft / _RECORD, {"step": step, "eval_loss": eval_loss, "sizes": sizes, "state": state})
        return path

    def prune(self, keep: int) -> None:
        """Keeps the last `keep` and the best, and clears what a crash left behind."""
        for leftover in list(self.folder.glob(f"step-*{UNFINISHED}")):
            discard(leftover)
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:
                discard(checkpoint.path)
