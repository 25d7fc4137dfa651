"""Runs a trial, and reports its evaluations to a search: polymoe's, or a user's own with Optuna or Ray."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from polymoe.config import Config, load_config
from polymoe.errors import UserError, suggest
from polymoe.report.runs import read_metrics
from polymoe.run.output.callbacks import Callback, RunState
from polymoe.run.train.train import run_training, train
from polymoe.store.folder import RunFolder
from polymoe.tune.spec import RESUMING

if TYPE_CHECKING:
    import optuna

# Every rank asks it at each evaluation, with the step, the metrics, and the run's last step. If it says yes on one
# rank, all stop.
ShouldStop = Callable[[int, dict[str, float], int], bool]


class Outcome(NamedTuple):
    step: int
    metrics: dict[str, float]
    pruned: bool


def run_trial(config: Config, should_stop: ShouldStop, host_share: float = math.inf) -> Outcome:
    """All ranks are handed one finished config, so none of them draws anything. `host_share` is the trial's part of the
    host's memory, in bytes."""

    def evaluated(run: RunState, metrics: dict[str, float]) -> None:
        if should_stop(run.step, metrics, run.config.train.last_step):
            run.stop()

    summary = run_training(config, [_NoteResumed(), _AtEvaluations(evaluated)], quiet=True, host_share=host_share)
    return Outcome(summary["step"], _last_values(RunFolder(config.output)), summary["status"] == "stopped")


class _NoteResumed(Callback):
    """From here on a failure is the trial's, and does not mean that it cannot resume."""

    def on_start(self, run: RunState) -> None:
        if run.rank == 0:
            (run.config.output / RESUMING).unlink(missing_ok=True)


class _FirstStepDone(Exception):
    pass


class _FirstStep(Callback):
    def __init__(self) -> None:
        self.metrics: list[str] = []

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        if run.step == 1:
            self.metrics = list(metrics)
            raise _FirstStepDone  # `stop` would write a checkpoint


def check_first_step(config: Config, objective: list[str], output: Path) -> None:
    """Takes one step, which meets every mistake that training would, fills the token cache and names the metrics."""
    overrides = ["train.steps=1", "train.epochs=null", "eval.max_examples=1", "wandb="]
    overrides.append(f"monitor.every={min(config.monitor.every, 1)}")
    first = _FirstStep()
    with suppress(_FirstStepDone):
        train(load_config(config.model_copy(update={"output": output}), overrides), callbacks=[first], quiet=True)
    # A task need not be in the first step.
    families = {key.removesuffix(task) for key in first.metrics for task in config.tasks if key.endswith(f"/{task}")}
    per_task = [family + task for family in families if not family.startswith("eval/") for task in config.trained_tasks]
    known = sorted({*first.metrics, *per_task})
    for key in objective:
        if key not in known:
            raise UserError(f"tune.objective: this config logs no {key!r}. {suggest(key, known)}")


class _AtEvaluations(Callback):
    """Calls `evaluated` after each evaluation during training, with the latest value of every metric."""

    def __init__(self, evaluated: Callable[[RunState, dict[str, float]], None]) -> None:
        self._evaluated, self._latest = evaluated, dict[str, float]()

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        self._latest |= metrics
        if run.step > 0 and any(key.startswith("eval/") for key in metrics):
            self._evaluated(run, dict(self._latest))


def _last_values(run: RunFolder) -> dict[str, float]:
    """Reads the file, since a run that resumes at its end takes no step."""
    return {key: float(curve.values[-1]) for key, curve in read_metrics(run.metrics.path, ("",)).curves.items()}


class OptunaCallback(_AtEvaluations):
    """Reports `metric` to `trial` at each evaluation, and stops the run if the pruner says so.

    Optuna takes no reports in a study with several objectives, so there nothing is reported or pruned.
    With several ranks, give it only to the rank that has the trial. The others stop with that one.
    """

    def __init__(self, trial: "optuna.Trial", metric: str = "eval/loss") -> None:
        super().__init__(self._report)
        self._trial, self._metric, self._is_pruned = trial, metric, False
        self._last: dict[str, float] | None = None

    def _report(self, run: RunState, metrics: dict[str, float]) -> None:
        if self._metric in metrics and len(self._trial.study.directions) == 1:
            self._trial.report(metrics[self._metric], run.step)
            if run.step < run.config.train.last_step and self._trial.should_prune():
                self._is_pruned = True
                run.stop()

    def on_end(self, run: RunState, summary: dict[str, Any]) -> None:
        self._last = _last_values(RunFolder(run.config.output))

    def result(self) -> float:
        """The metric's last value, for the objective to return. Raises `optuna.TrialPruned` if the run was pruned."""
        from optuna import TrialPruned

        if self._last is None:
            raise UserError("OptunaCallback.result: no run has ended. Pass the callback to polymoe.train first.")
        if self._is_pruned:
            raise TrialPruned
        if self._metric not in self._last:
            raise UserError(f"OptunaCallback: the run logged no {self._metric!r}. {suggest(self._metric, self._last)}")
        return self._last[self._metric]


class RayCallback(_AtEvaluations):
    """Passes `step` and the latest value of every metric to `report` at each evaluation.

    That is `ray.tune.report` in a trainable, and `ray.train.report` on every worker of a Ray Train job.
    """

    def __init__(self, report: Callable[[dict[str, float]], None]) -> None:
        super().__init__(lambda run, metrics: report({"step": run.step, **metrics}))
