"""The `checkpoints` folder: which ones exist, adding one atomically, and which to keep."""

import re
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymoe.errors import UserError
from polymoe.store.files import atomic, clear_drafts, discard
from polymoe.store.ownership import is_checkpoint_file, require_free
from polymoe.store.versioned import read_versioned, to_json, write_versioned

_NAME = re.compile(r"step-(\d{8,})")
_RECORD, _FORMAT = "checkpoint.json", 2
MONITOR_FILE = "monitor.npz"
_READ_BYTES = 1 << 22


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    eval_loss: float | None
    state: dict[str, Any]
    sizes: dict[str, int]
    checksums: dict[str, int]
    settings: dict[str, Any] | None = None  # the run's config and defaults; format 1 has none

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        record = read_versioned(path / _RECORD, delete_advice(path), _FORMAT)
        with suppress(KeyError):
            if record["checksum"] == _record_checksum(record):
                files = record["sizes"], record["checksums"]
                return cls(path, record["step"], record["eval_loss"], record["state"], *files, record.get("settings"))
        raise UserError(f"{path / _RECORD}: has changed since it was saved. {delete_advice(path)}")

    @property
    def eval_data(self) -> dict[str, str]:
        """Eval losses compare only where these fingerprints of the tasks are equal."""
        return {task: sides["eval"] for task, sides in self.state.get("data", {}).items()}

    def verify(self) -> None:
        """Checks only the files' sizes, which is quick."""
        for name, size in self.sizes.items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                raise UserError(
                    f"{file}: missing or not the {size:,} bytes that were saved. {delete_advice(self.path)}"
                )

    def verify_contents(self, part: int = 0, parts: int = 1) -> None:
        """Reads every byte. Processes that see the same files may each take a part of them."""
        self.verify()
        names = sorted(self.sizes)[part::parts]
        for name, found in checksums(self.path / name for name in names).items():
            if found != self.checksums.get(name):
                raise UserError(f"{self.path / name}: has changed since it was saved. {delete_advice(self.path)}")


def checksums(files: Iterable[Path]) -> dict[str, int]:
    """Returns each file's CRC-32 by its name. That guards against accidents, and keeps up with a disk."""
    found = {}
    for path in files:
        with path.open("rb") as file:
            found[path.name] = 0
            while chunk := file.read(_READ_BYTES):
                found[path.name] = zlib.crc32(chunk, found[path.name])
    return found


def write_record(
    draft: Path,
    step: int,
    eval_loss: float | None,
    state: dict[str, Any],
    settings: dict[str, Any],
    known: dict[str, int],
) -> None:
    """Adds a checkpoint's last file. `known` has the checksums that were taken already."""
    files = sorted(draft.iterdir())
    record = {
        "step": step,
        "eval_loss": eval_loss,
        "sizes": {file.name: file.stat().st_size for file in files},
        "checksums": known | checksums(file for file in files if file.name not in known),
        "state": state,
        "settings": settings,
    }
    write_versioned(draft / _RECORD, record | {"checksum": _record_checksum(record)}, _FORMAT)


def _record_checksum(record: dict[str, Any]) -> int:
    """The rest of a record is checked against the files."""
    keys = ["step", "eval_loss", "state"] + ["settings"] * ("settings" in record)
    return zlib.crc32(to_json({key: record[key] for key in keys}).encode())


def delete_advice(checkpoint: Path) -> str:
    return f"Restore it from a copy, or delete {checkpoint} to use an earlier checkpoint."


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """The oldest comes first."""
        found = [Checkpoint.read(path) for path in self._named() if any(map(is_checkpoint_file, path.glob("*")))]
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        """Only checkpoints that were evaluated on the same examples as the last one are compared."""
        found = self.all()
        evaluated = [each for each in found if each.eval_loss is not None and each.eval_data == found[-1].eval_data]
        return min(evaluated, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def require_free_after(self, step: int) -> None:
        for path in self._named():
            if int(path.name.removeprefix("step-")) > step:
                require_free(path)

    def adding(self, step: int) -> AbstractContextManager[Path]:
        """Yields the name of a folder to make and fill. Unless the block raises, that becomes the checkpoint."""
        self.folder.mkdir(exist_ok=True)
        return atomic(self.path(step))

    def prune(self, keep: int) -> None:
        """Keeps the last `keep` and the best, and clears what a crash left behind."""
        self._clear_leftovers()
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:
                _remove(checkpoint.path)

    def remove_all(self) -> None:
        self._clear_leftovers()
        for path in self._named():
            _remove(path)
        with suppress(OSError):  # it stays if a user has files there
            self.folder.rmdir()

    def _named(self, suffix: str = "") -> list[Path]:
        paths = self.folder.glob(f"step-*{suffix}")
        return [path for path in paths if _NAME.fullmatch(path.name.removesuffix(suffix))]

    def _clear_leftovers(self) -> None:
        clear_drafts(self.folder)
        for draft in self._named(".unfinished"):  # as format 1 named them
            _remove(draft)


def _remove(checkpoint: Path) -> None:
    """What a user or a callback has put into its folder stays there."""
    files = list(checkpoint.glob("*"))
    own = list(filter(is_checkpoint_file, files))
    if own and own == files:
        discard(checkpoint)
    else:
        # The record goes last, so that after a crash this is still an old checkpoint, which is pruned again.
        for file in sorted(own, key=lambda file: file.name == _RECORD):
            file.unlink()
