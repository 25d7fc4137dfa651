"""The record of a search, in an Optuna study that any number of processes may work on.

A process holds a lock on each trial that it runs. So a running trial of this folder with a free lock was interrupted.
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

from polymoe.config.tune import Dimension
from polymoe.errors import UserError, hide_passwords
from polymoe.report.search_page import State, Trial
from polymoe.store.files import make_folder, write_text
from polymoe.store.ownership import is_trial_error
from polymoe.store.versioned import require_known_format
from polymoe.tune.space import REDUCTION, Plan, Values


def open_storage(plan: Plan) -> BaseStorage:
    if plan.settings.storage is None:
        # Optuna's own lock outlives a killed process.
        lock: Any = plan.folder.lock("journal")
        with lock:
            _drop_torn_line(plan.folder.journal)
        return JournalStorage(JournalFileBackend(str(plan.folder.journal), lock))
    try:
        url = make_url(plan.settings.storage)
        if "@" in (url.host or ""):
            raise ValueError("write an @ in the password as %40")
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ValueError("other processes cannot read a database in memory")
            url = url.set(database=str(plan.home / str(url.database)))
        return RDBStorage(url.render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True})
    except (SQLAlchemyError, OptunaError, ImportError, RuntimeError, ValueError) as error:
        reason = without_password(str(error.__cause__ or error).strip().partition("\n")[0], plan)
        raise UserError(
            f"tune.storage: cannot open the database ({reason}). Give a URL such as postgresql://USER@HOST/NAME, and "
            "install its driver."
        ) from None


def without_password(text: str, plan: Plan) -> str:
    return hide_passwords(text, plan.settings.storage or "")


def _drop_torn_line(journal: Path) -> None:
    """The next line would join it, and make the whole file unreadable."""
    with journal.open("a+b") as file:
        file.seek(0)
        if not (content := file.read()).endswith(b"\n"):
            file.truncate(content.rfind(b"\n") + 1)


_FORMAT = 2
# Until so many have a result, trials are drawn at random.
_RANDOM_TRIALS = 5
_STATES: dict[TrialState, State] = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


@contextmanager
def open_study(plan: Plan) -> Iterator["Study"]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with closing(Study(plan)) as study:
        yield study


class Study:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._owner = plan, plan.folder.open()
        self._storage, self._held = open_storage(plan), dict[int, BaseFileLock]()
        self._name = plan.settings.name or (plan.config.output.name if plan.settings.storage else "polymoe")
        self._loaded: optuna.Study | None = None
        self._starts: dict[int, int | None] = {}  # of interrupted trials, as they were found
        with suppress(KeyError):
            self._loaded = optuna.load_study(study_name=self._name, storage=self._storage)
        if strangers := plan.folder.trial_numbers() - self._own_numbers():
            self.close()
            raise UserError(
                f"output: {plan.folder.trial(min(strangers)).path} is of another study than {self._name!r}. Restore "
                "tune.storage and tune.name, or choose another output."
            )

    def close(self) -> None:
        for lock in self._held.values():
            lock.release()
        if isinstance(self._storage, optuna.storages.RDBStorage):
            self._storage.remove_session()
            self._storage.engine.dispose()

    @property
    def inner(self) -> optuna.Study:
        assert self._loaded is not None
        return self._loaded

    def definition(self) -> dict[str, Any] | None:
        """What was given to `begin`. None for a new study."""
        if self._loaded is None:
            return None
        stored = self._loaded.user_attrs.get("polymoe")
        if stored is None and self._frozen():
            raise UserError(f"tune.name: the study {self._name!r} was not made by polymoe. Choose another name.")
        if stored is not None:
            require_known_format(stored["format"], f"the study {self._name!r}", _FORMAT)
        return stored

    def begin(self, definition: dict[str, Any]) -> None:
        with self.plan.folder.lock("search"):
            directions: Any = [f"{way}imize" for way in self.plan.settings.objective.values()]
            self._loaded = optuna.create_study(
                storage=self._storage, study_name=self._name, directions=directions, load_if_exists=True
            )
            if self.definition() is None:
                own = {key: _encoded(self.plan.settings.space[key], v) for key, v in self.plan.own_values().items()}
                self.inner.set_user_attr("polymoe", {"format": _FORMAT, **definition})
                self.inner.enqueue_trial(own, skip_if_exists=True)

    def trials(self) -> list[Trial]:
        return [self._read(frozen) for frozen in self._frozen() if "owner" in frozen.user_attrs]

    def has_work(self) -> bool:
        trials, own = self.trials(), self._own_numbers()
        return len(trials) < self.plan.settings.trials or any(t.state == "running" and t.number in own for t in trials)

    def take(self) -> Trial | None:
        """An interrupted trial, or else a new one. End it with `finish` or `fail`."""
        with self.plan.folder.lock("search"):
            for number in sorted(self._own_numbers()):
                if self._get(number).state == TrialState.RUNNING and self._hold(number):
                    frozen = self._get(number)  # it may have ended just before its lock was free
                    if frozen.state == TrialState.RUNNING:
                        if not frozen.user_attrs.get("doomed"):
                            self._starts[number] = self._last_start(number)
                            return self._read(frozen)
                        self.inner.tell(number, state=TrialState.PRUNED)
                    self._held.pop(number).release()
            if len(self.trials()) >= self.plan.settings.trials:
                return None
            trial = self.inner.ask()
            # One seed for all would draw the same trials again after a resume, and on every machine.
            seed = int(np.random.SeedSequence([self.plan.settings.seed, trial.number]).generate_state(1)[0])
            self.inner.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            for key, dimension in self.plan.settings.space.items():
                _draw(trial, key, dimension)
            self._hold(trial.number)
            trial.set_user_attr("owner", self._owner)
            return self._read(self._get(trial.number))

    def record(self, number: int, step: int, metrics: dict[str, float]) -> None:
        objective, trial = self.plan.settings.objective, self._live(number)
        kept = {key: value for key, value in metrics.items() if key in objective or key.startswith("eval/loss/")}
        trial.set_user_attr("progress", {"step": step, "metrics": kept})
        first, *others = objective
        if not others and first in kept and step not in self._get(number).intermediate_values:
            trial.report(kept[first], step)

    def should_prune(self, number: int) -> bool:
        self.inner.pruner = optuna.pruners.SuccessiveHalvingPruner(self.plan.first_comparison, REDUCTION)
        return self.plan.prunes and self._live(number).should_prune()

    def doom(self, number: int) -> None:
        """Notes the decision to prune, so that it holds if the search is killed before the ranks have stopped."""
        self._live(number).set_user_attr("doomed", True)

    def finish(self, number: int, step: int, metrics: dict[str, float], pruned: bool) -> None:
        self.record(number, step, metrics)
        values = {key: metrics.get(key, math.nan) for key in self.plan.settings.objective}
        if pruned:
            self._end(number, TrialState.PRUNED)
        elif key := next((key for key, value in values.items() if not math.isfinite(value)), None):
            self.fail(number, f"{key} {'is not finite' if key in metrics else 'was never logged'}.")
        else:
            self._end(number, TrialState.COMPLETE, list(values.values()))

    def fail(self, number: int, error: str) -> None:
        error = without_password(error, self.plan).encode(errors="backslashreplace").decode()
        if (start := self._starts.get(number)) is not None and start == self._last_start(number):
            raise UserError(f"Trial {number} is kept, but cannot resume. {error}")
        self._live(number).set_user_attr("error", error)
        make_folder(self.plan.folder.trial(number).path)
        heading = self._read(self._get(number)).describe()
        write_text(self.plan.folder.error(number), f"{heading}\n{error}\n", is_trial_error)
        self._end(number, TrialState.FAIL)

    def _last_start(self, number: int) -> int | None:
        """A run writes its config again once it has taken up its checkpoint. None if it has no checkpoint."""
        folder = self.plan.folder.trial(number)
        return folder.config.stat().st_mtime_ns if any(folder.checkpoints.folder.glob("step-*")) else None

    def _end(self, number: int, state: TrialState, values: list[float] | None = None) -> None:
        self.inner.tell(number, values, state)
        self._held.pop(number).release()

    def _hold(self, number: int) -> bool:
        lock = self.plan.folder.lock(number)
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

    def _own_numbers(self) -> set[int]:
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
            for key, dimension in self.plan.settings.space.items()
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
