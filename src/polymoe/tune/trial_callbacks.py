"""These callbacks report a run's evaluations to an Optuna trial or to Ray."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from polymoe.errors import UserError, suggest
from polymoe.report.runs import read_metrics
from polymoe.run.output.callbacks import Callback, RunState
from polymoe.store.folder import RunFolder

if TYPE_CHECKING:
    import optuna


class AtEvaluations(Callback):
    """Calls `evaluated` after each evaluation during training, with the latest value of every metric."""

    def __init__(self, evaluated: Callable[[RunState, dict[str, float]], None]) -> None:
        self._evaluated, self._latest = evaluated, dict[str, float]()

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        self._latest |= metrics
        if run.step > 0 and any(key.startswith("eval/") for key in metrics):
            self._evaluated(run, dict(self._latest))


def last_values(run: RunFolder) -> dict[str, float]:
    """Reads the file, since a run that resumes at its end takes no step."""
    return {key: float(curve.values[-1]) for key, curve in read_metrics(run.metrics.path, ("",)).curves.items()}


class OptunaCallback(AtEvaluations):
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
            if run.step < run.config.train.steps and self._trial.should_prune():
                self._is_pruned = True
                run.stop()

    def on_end(self, run: RunState, summary: dict[str, Any]) -> None:
        self._last = last_values(RunFolder(run.config.output))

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


class RayCallback(AtEvaluations):
    """Passes `step` and the latest value of every metric to `report` at each evaluation.

    That is `ray.tune.report` in a trainable, and `ray.train.report` on every worker of a Ray Train job.
    """

    def __init__(self, report: Callable[[dict[str, float]], None]) -> None:
        super().__init__(lambda run, metrics: report({"step": run.step, **metrics}))
