"""The output of a search: its study, its locks and a run folder for each trial."""

import secrets
from pathlib import Path

from filelock import BaseFileLock, FileLock

from polymoe.errors import UserError
from polymoe.store.files import make_folder
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_best_config, is_report, require_free
from polymoe.store.versioned import read_versioned, write_versioned


class SearchFolder:
    def __init__(self, output: Path) -> None:
        self.path = output / "search"
        self.best = output / "best.yaml"
        self.report = output / "search.html"
        self.journal = self.path / "study.jsonl"
        self.debug = self.path / "debug"
        self._manifest = self.path / "search.json"

    def open(self) -> str:
        """Creates the folder if need be. The result marks, in a shared study, the trials that belong to it."""
        taken = next((path for path in (self.best, self.report, self.journal, self.debug) if path.exists()), None)
        if taken and not self._manifest.exists():
            raise UserError(f"output: a new search would overwrite {taken}. Move it, or choose another output.")
        require_free(self.best, is_best_config)
        require_free(self.report, is_report)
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
