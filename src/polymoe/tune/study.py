"""Keeps the record of a search in an Optuna study that any number of processes may work on.

A process holds a lock on each trial that it runs. So a running trial of this folder with a free lock was interrupted.
Wherever trials run, they come from `Study.pending` and are pruned by `Study.report`.
"""

import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from filelock import BaseFileLock, Timeout
from optuna.exceptions import OptunaError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from polymoe.config import Config
from polymoe.config.tune import Dimension
from polymoe.errors import UserError, hide_passwords
from polymoe.report.search_page import State, Trial
from polymoe.store.files import make_folder, write_text
from polymoe.store.ownership import is_trial_error
from polymoe.store.versioned import require_known_format
from polymoe.tune.spec import RESUMING, SearchSpec, Values

_FORMAT = 2
# Until so many have a result, trials are drawn at random.
_RANDOM_TRIALS = 5
# Of the trials that reach a comparison, one in so many goes on, for so many times as long.
_REDUCTION = 3
# This attribute of a trial holds the decision to prune it, in case the search is killed before its ranks have stopped.
_TO_PRUNE = "doomed"
_STATES: dict[TrialState, State] = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


@contextmanager
def open_study(spec: SearchSpec) -> Iterator["Study"]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with closing(Study(spec)) as study:
        yield study


class Study:
    def __init__(self, spec: SearchSpec) -> None:
        self.spec, self._owner = spec, spec.folder.open()
        self._storage, self._held = _open_storage(spec), dict[int, BaseFileLock]()
        self._name = spec.settings.name or (spec.config.output.name if spec.settings.storage else "polymoe")
        self._loaded: optuna.Study | None = None
        with suppress(KeyError):
            self._loaded = optuna.load_study(study_name=self._name, storage=self._storage)
        if foreign := spec.folder.trial_numbers() - self._numbers_here():
            self.close()
            raise UserError(
                f"output: {spec.folder.trial(min(foreign)).path} is of another study than {self._name!r}. Restore "
                "tune.storage and tune.name, or choose another output."
            )

    def close(self) -> None:
        for lock in self._held.values():
            lock.release()
        if isinstance(self._storage, RDBStorage):
            self._storage.remove_session()
            self._storage.engine.dispose()

    @property
    def inner(self) -> optuna.Study:
        assert self._loaded is not None
        return self._loaded

    def definition(self) -> dict[str, Any] | None:
        """Returns what was given to `begin`, or None for a new study."""
        if self._loaded is None:
            return None
        stored = self._loaded.user_attrs.get("polymoe")
        if stored is None and self._frozen():
            raise UserError(f"tune.name: the study {self._name!r} was not made by polymoe. Choose another name.")
        if stored is not None:
            require_known_format(stored["format"], f"the study {self._name!r}", _FORMAT)
        return stored

    def begin(self, definition: dict[str, Any]) -> None:
        with self.spec.folder.lock("search"):
            directions: Any = [f"{way}imize" for way in self.spec.settings.objective.values()]
            self._loaded = optuna.create_study(
                storage=self._storage, study_name=self._name, directions=directions, load_if_exists=True
            )
            if self.definition() is None:
                first = {
                    key: _encoded(self.spec.settings.space[key], v) for key, v in self.spec.configured_values().items()
                }
                self.inner.set_user_attr("polymoe", {"format": _FORMAT, **definition})
                self.inner.enqueue_trial(first, skip_if_exists=True)

    def trials(self) -> list[Trial]:
        return [self._read(frozen) for frozen in self._frozen() if "owner" in frozen.user_attrs]

    def has_work(self) -> bool:
        trials, here = self.trials(), self._numbers_here()
        return len(trials) < self.spec.settings.trials or any(t.state == "running" and t.number in here for t in trials)

    def pending(self) -> Iterator[tuple[int, Config]]:
        """Yields the number and config of each trial that is to run. End it with `finish` or `fail`."""
        while (trial := self.take()) is not None:
            try:
                config = self.spec.trial_config(trial.number, trial.values)
            except UserError as error:
                self.fail(trial.number, str(error))
            else:
                yield trial.number, config

    def take(self) -> Trial | None:
        """Locks an interrupted trial, or else draws a new one."""
        with self.spec.folder.lock("search"):
            for number in sorted(self._numbers_here()):
                if self._get(number).state == TrialState.RUNNING and self._hold(number):
                    frozen = self._get(number)  # it may have ended just before its lock was free
                    if frozen.state == TrialState.RUNNING:
                        if not frozen.user_attrs.get(_TO_PRUNE):
                            self._mark_resuming(number)
                            return self._read(frozen)
                        self.inner.tell(number, state=TrialState.PRUNED)
                    self._held.pop(number).release()
            if len(self.trials()) >= self.spec.settings.trials:
                return None
            trial = self.inner.ask()
            # One seed for all would draw the same trials again after a resume, and on every machine.
            seed = int(np.random.SeedSequence([self.spec.settings.seed, trial.number]).generate_state(1)[0])
            self.inner.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            for key, dimension in self.spec.settings.space.items():
                _draw(trial, key, dimension)
            self._hold(trial.number)
            trial.set_user_attr("owner", self._owner)
            return self._read(self._get(trial.number))

    def record(self, number: int, step: int, metrics: dict[str, float]) -> None:
        objective, trial = self.spec.settings.objective, self._live(number)
        kept = {key: value for key, value in metrics.items() if key in objective or key.startswith("eval/loss/")}
        trial.set_user_attr("progress", {"step": step, "metrics": kept})
        first, *others = objective
        if not others and first in kept and step not in self._get(number).intermediate_values:
            trial.report(kept[first], step)

    def report(self, number: int, step: int, metrics: dict[str, float], last_step: int) -> bool:
        """Records an evaluation, and returns whether the trial is to be pruned there."""
        self.record(number, step, metrics)
        settings = self.spec.settings
        # Several objectives give no order to prune by.
        if step == last_step or not settings.prune or len(settings.objective) > 1:
            return False
        first_comparison = settings.prune_after or max((self.spec.config.train.steps or last_step) // 10, 1)
        self.inner.pruner = optuna.pruners.SuccessiveHalvingPruner(first_comparison, _REDUCTION)
        trial = self._live(number)
        # Ranks that Ray has restarted ask again, and the pruner judges each comparison only once.
        if prune := trial.user_attrs.get(_TO_PRUNE, False) or trial.should_prune():
            trial.set_user_attr(_TO_PRUNE, True)
        return prune

    def finish(self, number: int, step: int, metrics: dict[str, float], pruned: bool) -> None:
        self.record(number, step, metrics)
        values = {key: metrics.get(key, math.nan) for key in self.spec.settings.objective}
        if pruned:
            self._end(number, TrialState.PRUNED)
        elif key := next((key for key, value in values.items() if not math.isfinite(value)), None):
            self.fail(number, f"{key} {'is not finite' if key in metrics else 'was never logged'}.")
        else:
            self._end(number, TrialState.COMPLETE, list(values.values()))

    def fail(self, number: int, error: str) -> None:
        error = without_password(error, self.spec).encode(errors="backslashreplace").decode()
        if self._resuming(number).exists():
            raise UserError(f"Trial {number} is kept, but cannot resume. {error}")
        self._live(number).set_user_attr("error", error)
        make_folder(self.spec.folder.trial(number).path)
        heading = self._read(self._get(number)).describe()
        write_text(self.spec.folder.error(number), f"{heading}\n{error}\n", is_trial_error)
        self._end(number, TrialState.FAIL)

    def _mark_resuming(self, number: int) -> None:
        if any(self.spec.folder.trial(number).checkpoints.folder.glob("step-*")):
            self._resuming(number).touch()
        else:
            self._resuming(number).unlink(missing_ok=True)

    def _resuming(self, number: int) -> Path:
        return self.spec.folder.trial(number).path / RESUMING

    def _end(self, number: int, state: TrialState, values: list[float] | None = None) -> None:
        self._resuming(number).unlink(missing_ok=True)
        self.inner.tell(number, values, state)
        self._held.pop(number).release()

    def _hold(self, number: int) -> bool:
        lock = self.spec.folder.lock(number)
        if number in self._held:
            return False
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._held[number] = lock
        return True

    def _frozen(self) -> list[FrozenTrial]:
        return [] if self._loaded is None else self._loaded.get_trials(deepcopy=False)

    def _numbers_here(self) -> set[int]:
        return {frozen.number for frozen in self._frozen() if frozen.user_attrs.get("owner") == self._owner}

    def _id(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(self._name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def _get(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._id(number))

    def _live(self, number: int) -> optuna.Trial:
        return optuna.Trial(self.inner, self._id(number))

    def _read(self, frozen: FrozenTrial) -> Trial:
        values: Values = {
            key: frozen.params[key] if dimension.choices is None else json.loads(frozen.params[key])
            for key, dimension in self.spec.settings.space.items()
        }
        progress = frozen.user_attrs.get("progress", {"step": 0, "metrics": {}})
        curve, error = dict(frozen.intermediate_values), frozen.user_attrs.get("error", "")
        return Trial(frozen.number, _STATES[frozen.state], values, **progress, curve=curve, error=error)


def _encoded(dimension: Dimension, value: Any) -> Any:
    """Optuna's choices cannot be lists or sections, and it takes `true` for 1."""
    return value if dimension.choices is None else json.dumps(value)


def _draw(trial: optuna.Trial, key: str, dimension: Dimension) -> None:
    if dimension.choices is not None:
        trial.suggest_categorical(key, [_encoded(dimension, choice) for choice in dimension.choices])
    else:
        suggest: Any = trial.suggest_int if isinstance(dimension.low, int) else trial.suggest_float
        suggest(key, dimension.low, dimension.high, log=dimension.log)


def _open_storage(spec: SearchSpec) -> BaseStorage:
    if spec.settings.storage is None:
        # Optuna's own lock outlives a killed process.
        lock: Any = spec.folder.lock("journal")
        with lock:
            _drop_torn_line(spec.folder.journal)
        return JournalStorage(JournalFileBackend(str(spec.folder.journal), lock))
    try:
        url = make_url(spec.settings.storage)
        if "@" in (url.host or ""):
            raise ValueError("write an @ in the password as %40")
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ValueError("other processes cannot read a database in memory")
            url = url.set(database=str(spec.config_folder / str(url.database)))
        return RDBStorage(url.render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True})
    except (SQLAlchemyError, OptunaError, ImportError, RuntimeError, ValueError) as error:
        reason = without_password(str(error.__cause__ or error).strip().partition("\n")[0], spec)
        raise UserError(
            f"tune.storage: cannot open the database ({reason}). Give a URL such as postgresql://USER@HOST/NAME, and "
            "install its driver."
        ) from None


def without_password(text: str, spec: SearchSpec) -> str:
    return hide_passwords(text, spec.settings.storage or "")


def _drop_torn_line(journal: Path) -> None:
    """The next line would join it, and make the whole file unreadable."""
    with journal.open("a+b") as file:
        file.seek(0)
        if not (content := file.read()).endswith(b"\n"):
            file.truncate(content.rfind(b"\n") + 1)
