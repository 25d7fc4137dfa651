"""Runs a trial on its ranks. They are all handed one finished config, so none of them draws anything."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from polymoe.config import Config, load_config
from polymoe.errors import UserError, suggest
from polymoe.run.output.callbacks import Callback, RunState
from polymoe.run.train.train import train
from polymoe.store.folder import RunFolder
from polymoe.tune.spec import RESUMING
from polymoe.tune.trial_callbacks import AtEvaluations, last_values

# Every rank asks it at each evaluation, with the step, the metrics, and whether that is the last step. If it says yes
# on one rank, all stop.
ShouldStop = Callable[[int, dict[str, float], bool], bool]


class Outcome(NamedTuple):
    step: int
    metrics: dict[str, float]
    pruned: bool


def run_trial(config: Config, should_stop: ShouldStop) -> Outcome:
    def evaluated(run: RunState, metrics: dict[str, float]) -> None:
        if should_stop(run.step, metrics, run.step == config.train.steps):
            run.stop()

    summary = train(config, callbacks=[_NoteResumed(), AtEvaluations(evaluated)], quiet=True)
    return Outcome(summary["step"], last_values(RunFolder(config.output)), summary["status"] == "stopped")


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
    overrides = ["train.steps=1", "eval.max_examples=1", f"monitor.every={min(config.monitor.every, 1)}", "wandb="]
    first = _FirstStep()
    with suppress(_FirstStepDone):
        train(load_config(config.model_copy(update={"output": output}), overrides), callbacks=[first], quiet=True)
    # A task need not be in the first step.
    families = {key.removesuffix(task) for key in first.metrics for task in config.tasks if key.endswith(f"/{task}")}
    per_task = [family + task for family in families if not family.startswith("eval/") for task in config.tasks]
    known = sorted({*first.metrics, *per_task})
    for key in objective:
        if key not in known:
            raise UserError(f"tune.objective: this config logs no {key!r}. {suggest(key, known)}")
