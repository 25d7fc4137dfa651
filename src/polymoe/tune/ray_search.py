"""Runs a study's trials on Ray Tune, each as a Ray Train job.

Tune stops a trial by killing it, some time after the result that it judged. Here its scheduler's verdict goes back to
the ranks instead, which wait for it, so that they stop together at that very step.
"""

import asyncio
import json
import math
import os
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed
from polymoe.tune.cluster import Cluster
from polymoe.tune.space import REDUCTION, Plan
from polymoe.tune.study import Study, open_study

# Tune insists on some resource. A CPU would be idle, and missing for the ranks.
_TRIAL_DRIVER = tune.PlacementGroupFactory([{"memory": 1 << 20}])


def run_trials(plan: Plan, cluster: Cluster) -> None:
    # The study is the record and has its own table. Ctrl-C leaves the trials to be resumed, like any other end.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_AIR_NEW_OUTPUT="0", TUNE_DISABLE_SIGINT_HANDLER="1")
    verdicts: Any = ray.remote(num_cpus=0)(_Verdicts).remote()
    with open_study(plan) as study:
        tune.Tuner(
            tune.with_resources(partial(_drive, cluster=cluster, verdicts=verdicts), _TRIAL_DRIVER),
            tune_config=tune.TuneConfig(
                search_alg=_FromStudy(study),
                scheduler=_Referee(study, verdicts),
                num_samples=-1,
                max_concurrent_trials=plan.settings.concurrent,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune", storage_path=str(cluster.scratch), verbose=0, callbacks=[_Crashes(study)]
            ),
        ).fit()


class _Verdicts:
    """An actor. Whether to stop, by trial and step."""

    def __init__(self) -> None:
        # An answer stays, since a worker that has died may still be waiting for it beside its successor.
        self._answers: dict[tuple[int, int], bool] = {}
        self._given: dict[tuple[int, int], asyncio.Event] = defaultdict(asyncio.Event)

    async def give(self, number: int, step: int, stop: bool) -> None:
        self._answers[number, step] = stop
        self._given[number, step].set()

    async def wait(self, number: int, step: int) -> bool:
        await self._given[number, step].wait()
        return self._answers[number, step]


class _Unsaved:
    """Tune pickles its parts to a file. The study is the only record, and its URL may have a password."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _FromStudy(_Unsaved, Searcher):
    def __init__(self, study: Study) -> None:
        Searcher.__init__(self)
        self._study = study

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        while (trial := self._study.take()) is not None:
            try:
                config = self._study.plan.trial_config(trial.number, trial.values)
            except UserError as error:
                self._study.fail(trial.number, str(error))
            else:
                # As text, since Tune would search any dictionary for its own kinds of ranges.
                return {"number": trial.number, "settings": config.model_dump_json()}
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Referee` and `_Crashes` record it."""


class _Referee(_Unsaved, FIFOScheduler):
    def __init__(self, study: Study, verdicts: Any) -> None:
        FIFOScheduler.__init__(self)
        self._study, self._verdicts, plan = study, verdicts, study.plan
        self._metric_name, mode = next(iter(plan.settings.objective.items()))
        # Each trial ends by itself, so the last comparison may lie far off.
        self._asha = ASHAScheduler(
            "step", "value", mode, 2**40, plan.first_comparison, REDUCTION, stop_last_trials=False
        )
        for trial in study.trials():  # ASHA's memory of an earlier process
            for step, value in sorted(trial.curve.items()):
                self._is_behind(trial.number, step, value)

    def _is_behind(self, number: int, step: int, value: float) -> bool:
        if not math.isfinite(value):
            return step >= self._study.plan.first_comparison
        asha: Any = self._asha
        stand_in = SimpleNamespace(trial_id=number)
        asha.on_trial_add(None, stand_in)
        return bool(asha.on_trial_result(None, stand_in, {"step": step, "value": value}) == self.STOP)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "evaluation" in result:
            number, (step, metrics, is_last) = trial.config["number"], json.loads(result["evaluation"])
            self._study.record(number, step, metrics)
            can_prune = self._study.plan.prunes and not is_last and self._metric_name in metrics
            if stop := can_prune and self._is_behind(number, step, metrics[self._metric_name]):
                self._study.doom(number)
            self._verdicts.give.remote(number, step, stop)
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if "failure" in result:
            self._study.fail(trial.config["number"], result["failure"])
        elif "outcome" in result:
            self._study.finish(trial.config["number"], *json.loads(result["outcome"]))


class _Crashes(_Unsaved, tune.Callback):
    """Of a trial's own driver. A scheduler hears of them before their cause is known."""

    def __init__(self, study: Study) -> None:
        self._study = study

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._study.fail(trial.config["number"], str(trial.get_error()))


def _drive(config: dict[str, Any], cluster: Cluster, verdicts: Any) -> dict[str, str]:
    function = partial(_be_rank, config["number"], config["settings"], verdicts)
    try:
        return {"outcome": cluster.run(function, [TuneReportCallback()])}
    except (UserError, RankFailed) as error:
        return {"failure": str(error)}


def _be_rank(number: int, settings: str, verdicts: Any) -> str:
    import ray.train

    from polymoe.tune.trial import run_trial

    def should_stop(step: int, metrics: dict[str, float], is_last: bool) -> bool:
        ray.train.report({"evaluation": json.dumps([step, metrics, is_last])})
        return ray.train.get_context().get_world_rank() == 0 and ray.get(verdicts.wait.remote(number, step))

    # As text: unpickling its class would make each process on the way back import transformers.
    return json.dumps(run_trial(Config.model_validate(json.loads(settings)), should_stop))
