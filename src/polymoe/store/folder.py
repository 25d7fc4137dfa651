"""The output of a run or a search: its files, its metrics, and the locks that keep each to one process."""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from polymoe.errors import UserError
from polymoe.store import ownership
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint, Checkpoints
from polymoe.store.files import atomic, clear_drafts, discard, file_digest, make_folder, sync
from polymoe.store.versioned import read_versioned, to_json, write_versioned

_FORMAT = 2
_SEARCH_MANIFEST = "search.json"
_STEP = re.compile(r"step-(\d{8,})")
# What format 1 wrote to `model`: two configs, and the files that a tokenizer saves.
_FORMAT_1_MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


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

    def is_trial(self) -> bool:
        return (self.path.absolute().parent / _SEARCH_MANIFEST).exists()

    def predictions(self, step: int) -> Path:
        return self.path / "predictions" / f"step-{step:08}.jsonl"

    def scores(self, step: int) -> Path:
        return self.path / "scores" / f"step-{step:08}.npz"

    def scored_steps(self) -> list[int]:
        return _steps(self.scores)

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            hint = f" Its inspection is in {self.inspection / 'start'}." if self.inspection.is_dir() else ""
            raise UserError(
                f"{self.path}: not a run folder (it has no run.json). Give the 'output' of a training run.{hint}"
            )
        fix = "If it is polymoe's, restore it from a copy. Otherwise choose another output."
        return read_versioned(self._manifest, fix, _FORMAT)

    def note(self, **values: Any) -> None:
        manifest = self.manifest()
        if manifest["format"] == 1 and self.model.is_dir() and ownership.is_free(self.model, self._is_own_model):
            manifest["model"] = file_digests(self.model)  # from format 2 on, it is known by nothing else
        write_versioned(self._manifest, manifest | values | {"format": _FORMAT})

    def checkpoint(self, best: bool = False) -> Checkpoint:
        self.manifest()
        checkpoint = self.checkpoints.best() if best else self.checkpoints.last()
        if checkpoint is None:
            fix = "Train it further. Of a search's trials, only the best `tune.keep` keep theirs."
            raise UserError(f"{self.path}: has no {'evaluated ' if best else ''}checkpoint. {fix}")
        return checkpoint

    def monitor_file(self) -> Path | None:
        """Every checkpoint has one. The folder of an inspection or a callback keeps it at the top, once it is saved."""
        if (checkpoint := self.checkpoints.last()) is not None:
            return checkpoint.path / MONITOR_FILE
        return path if (path := self.path / MONITOR_FILE).exists() else None

    def check_usable(self) -> None:
        """Refuses a folder in which a run may not write. It changes nothing."""
        if self._manifest.exists():
            self.manifest()
            ownership.require_free(self._manifest, ownership.is_manifest)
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

    def require_own_files(self, after: Checkpoint | None = None) -> None:
        """Refuses now what would be refused once a run, going on from this checkpoint, came to write it."""
        step, kinds = after.step if after else -1, dict[Path, ownership.IsOwn]()
        if after is None:
            kinds = {self.model: self._is_own_model, self.metrics.path: ownership.is_metrics}
        kinds |= {
            self.config: ownership.is_run_config,
            self.summary: ownership.is_versioned,
            self.report: ownership.is_report,
        }
        first_unscored = step + 1 if after and after.state["scores"] else step
        for place, kind in ((self.predictions, ownership.is_predictions), (self.scores, ownership.is_scores)):
            kinds |= {place(number): kind for number in _steps(place) if number >= first_unscored}
        for path, is_own in kinds.items():
            ownership.require_free(path, is_own)
        self.checkpoints.require_free_after(step)

    @contextmanager
    def writing_model(self) -> Iterator[Path]:
        """Yields the folder that becomes `model`. A user's model may look just like it, so its files are noted."""
        ownership.require_free(self.model, self._is_own_model)
        discard(self.model)
        with atomic(self.model) as draft:
            draft.mkdir()
            yield draft
            self.note(model=file_digests(draft))

    def _is_own_model(self, path: Path) -> bool:
        manifest, names = self.manifest(), _files(path)
        if manifest["format"] == 1:  # It noted nothing, but wrote the config straight after this folder.
            is_whole = {"config.json", "generation_config.json"} <= set(names)
            return is_whole and all(map(_FORMAT_1_MODEL_FILE.fullmatch, names)) and ownership.is_run_config(self.config)
        noted = manifest.get("model")
        return noted is not None and set(names) == set(noted) and file_digests(path) == noted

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
                write_versioned(self._manifest, {}, _FORMAT)
            for folder in (self.path, self.checkpoints.folder):
                clear_drafts(folder)
            yield
        finally:
            lock.release()


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, metrics: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, **metrics}) + "\n")

    def line(self, step: int) -> dict[str, Any]:
        """The result is empty if the line is missing or damaged."""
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
            ownership.require_free(self.path, ownership.is_metrics)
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


class SearchFolder:
    """It holds a search's study, its locks and a run folder for each trial."""

    def __init__(self, output: Path) -> None:
        self.path = output / "search"
        self.best = output / "best.yaml"
        self.report = output / "search.html"
        self.journal = self.path / "study.jsonl"
        self.debug = self.path / "debug"
        self._manifest = self.path / _SEARCH_MANIFEST

    def open(self) -> str:
        """Creates the folder if need be. The result marks, in a shared study, the trials that belong to it."""
        taken = next((path for path in (self.best, self.report, self.journal, self.debug) if path.exists()), None)
        if taken and not self._manifest.exists():
            raise UserError(f"output: a new search would overwrite {taken}. Move it, or choose another output.")
        ownership.require_free(self.best, ownership.is_best_config)
        ownership.require_free(self.report, ownership.is_report)
        make_folder(self.path / "locks")
        with self.lock("search"):
            if not self._manifest.exists():
                write_versioned(self._manifest, {"id": secrets.token_hex(8)})
        return str(read_versioned(self._manifest, "Restore it from a copy, or choose another output.")["id"])

    def lock(self, name: object) -> BaseFileLock:
        """The system releases it when its process dies."""
        return FileLock(self.path / "locks" / str(name))

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number}")

    def trial_numbers(self) -> set[int]:
        names = (path.name.removeprefix("trial-") for path in self.path.glob("trial-*"))
        return {int(name) for name in names if name.isdecimal()}

    def error(self, number: int) -> Path:
        return self.trial(number).path / "error.txt"


def file_digests(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _files(folder)}


def _steps(place: Callable[[int], Path]) -> list[int]:
    """Returns the steps whose file exists, in order."""
    paths = place(0).parent.glob("step-*")
    found = ((int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.stem)))
    return sorted(step for step, path in found if path == place(step))


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
