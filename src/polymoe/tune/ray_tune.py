"""Runs a study's trials on Ray Tune, each as a Ray Train job.

The study draws and prunes, as it does without Ray. Tune would stop a trial by killing it, some time after the result
that was judged. So the decision goes back to the ranks instead, which wait for it and stop together at that very step.
"""

import asyncio
import json
import os
from collections import defaultdict
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed
from polymoe.tune.ray_train import Cluster
from polymoe.tune.spec import SearchSpec, as_json
from polymoe.tune.study import Study, open_study

# Tune insists on some resource. A CPU would be idle, and missing for the ranks.
_TRIAL_DRIVER = tune.PlacementGroupFactory([{"memory": 1 << 20}])


def run_trials(spec: SearchSpec, cluster: Cluster) -> None:
    from polymoe.run.forecast.resources import equal_share_of_host  # a trial's driver needs no torch

    # The study is the record and has its own table. Ctrl-C leaves the trials to be resumed, like any other end.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_AIR_NEW_OUTPUT="0", TUNE_DISABLE_SIGINT_HANDLER="1")
    decisions: Any = ray.remote(num_cpus=0)(_StopDecisions).remote()
    # On a cluster, Ray decides which trials share a host.
    host_share = equal_share_of_host(spec.settings.concurrent if cluster.is_local else 1)
    driver = partial(_run_driver, cluster=cluster, decisions=decisions, host_share=host_share)
    with open_study(spec) as study:
        tune.Tuner(
            tune.with_resources(driver, _TRIAL_DRIVER),
            tune_config=tune.TuneConfig(
                search_alg=_StudySearcher(study),
                scheduler=_StudyScheduler(study, decisions),
                num_samples=-1,
                max_concurrent_trials=spec.settings.concurrent,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune", storage_path=str(cluster.scratch), verbose=0, callbacks=[_DriverCrashes(study)]
            ),
        ).fit()


class _StopDecisions:
    """This actor holds whether to stop, by trial and step."""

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


class _NotPickled:
    """Tune pickles its parts to a file. The study is the only record, and its URL may have a password."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _StudySearcher(_NotPickled, Searcher):
    def __init__(self, study: Study) -> None:
        Searcher.__init__(self)
        self._pending = study.pending()

    def set_search_properties(self, metric: Any, mode: Any, config: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        if (trial := next(self._pending, None)) is None:
            return Searcher.FINISHED
        number, config = trial
        # It goes as text, since Tune would search any dictionary for its own kinds of ranges.
        return {"number": number, "settings": as_json(config)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_StudyScheduler` and `_DriverCrashes` record it."""


class _StudyScheduler(_NotPickled, FIFOScheduler):
    def __init__(self, study: Study, decisions: Any) -> None:
        FIFOScheduler.__init__(self)
        self._study, self._decisions = study, decisions

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "evaluation" in result:
            number, (step, metrics, last_step) = trial.config["number"], json.loads(result["evaluation"])
            self._decisions.give.remote(number, step, self._study.report(number, step, metrics, last_step))
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if "failure" in result:
            self._study.fail(trial.config["number"], result["failure"])
        elif "outcome" in result:
            self._study.finish(trial.config["number"], *json.loads(result["outcome"]))


class _DriverCrashes(_NotPickled, tune.Callback):
    """Records the crashes of a trial's driver. A scheduler hears of them before their cause is known."""

    def __init__(self, study: Study) -> None:
        self._study = study

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._study.fail(trial.config["number"], str(trial.get_error()))


def _run_driver(config: dict[str, Any], cluster: Cluster, decisions: Any, host_share: float) -> dict[str, str]:
    function = partial(_run_rank, config["number"], config["settings"], decisions, host_share)
    try:
        return {"outcome": cluster.run(function, [TuneReportCallback()])}
    except (UserError, RankFailed) as error:
        return {"failure": str(error)}


def _run_rank(number: int, settings: str, decisions: Any, host_share: float) -> str:
    import ray.train

    from polymoe.tune.trial import run_trial

    def should_stop(step: int, metrics: dict[str, float], last_step: int) -> bool:
        ray.train.report({"evaluation": json.dumps([step, metrics, last_step])})
        return ray.train.get_context().get_world_rank() == 0 and ray.get(decisions.wait.remote(number, step))

    # It goes as text, since unpickling its class would make each process on the way back import transformers.
    return json.dumps(run_trial(Config.model_validate(json.loads(settings)), should_stop, host_share))
