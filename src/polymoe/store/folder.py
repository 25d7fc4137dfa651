"""A run folder: its files, and the lock that keeps it to one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from polymoe.errors import UserError
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint, Checkpoints
from polymoe.store.files import make_folder, read_versioned, write_versioned
from polymoe.store.metrics import MetricsFile


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.log = path / "log.txt"
        self.summary = path / "summary.json"
        self.model = path / "model"
        self.tensorboard = path / "tensorboard"
        self.report = path / "report.html"
        self.inspection = path / "inspection"
        self.evaluation = path / "evaluation"
        self.wandb_id = path / "wandb_id.txt"
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")

    def is_run(self) -> bool:
        return self._manifest.exists()

    def predictions(self, step: int) -> Path:
        return self.path / "predictions" / f"step-{step:08}.jsonl"

    def check_manifest(self) -> None:
        if not self._manifest.exists():
            hint = f" Its inspection is in {self.inspection / 'start'}." if self.inspection.is_dir() else ""
            raise UserError(
                f"{self.path}: not a run folder (it has no run.json). Give the 'output' of a training run.{hint}"
            )
        read_versioned(self._manifest, "Restore it from a copy.")

    def checkpoint(self, best: bool = False) -> Checkpoint:
        self.check_manifest()
        checkpoint = self.checkpoints.best() if best else self.checkpoints.last()
        if checkpoint is None:
            raise UserError(f"{self.path}: has no {'evaluated ' if best else ''}checkpoint yet. Train it further.")
        return checkpoint

    def monitor_file(self) -> Path | None:
        """That of the last checkpoint. A folder without checkpoints of its own keeps it at the top."""
        checkpoint = self.checkpoints.last()
        path = (self.path if checkpoint is None else checkpoint.path) / MONITOR_FILE
        return path if path.exists() else None

    def check_usable(self) -> None:
        """Whether a run may write here. It changes nothing."""
        if self._manifest.exists():
            self.check_manifest()
            return
        ours = (self.config, self.log, self.summary, self.model, self.tensorboard, self.metrics.path)
        if taken := next((path for path in (*ours, self.checkpoints.folder, self.report) if path.exists()), None):
            raise UserError(
                f"output: {self.path} is not a run folder, and a run would overwrite its {taken.name}. "
                "Choose another output."
            )
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))  # noqa: PTH110
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"{self.path}: cannot create this folder, as {nearest} is no writable folder. Choose another output."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates or reopens the folder for writing. The system releases the lock when a process dies."""
        self.check_usable()
        make_folder(self.path)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"output: {self.path} is in use by another process. Wait for it to end, or choose another output."
            ) from None
        except OSError as error:
            raise UserError(f"output: cannot write to {self.path} ({error.strerror}). Choose another output.") from None
        try:
            if not self._manifest.exists():
                write_versioned(self._manifest, {})
            yield
        finally:
            lock.release()
