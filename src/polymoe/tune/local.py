"""Runs trials on this host: each in new processes, so that a crash ends only that trial and frees its memory."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing import forkserver
from typing import Any, TypeVar

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed, launch
from polymoe.ranks.processes import child_processes
from polymoe.tune.space import Plan
from polymoe.tune.study import open_study

T = TypeVar("T")
Devices = str | Sequence[str]

# Elsewhere, system libraries do not survive a fork.
_FORKS = sys.platform == "linux"


def start_importing() -> None:
    """Ranks are forked from a server that has imported everything, and has neither computed nor touched CUDA."""
    if _FORKS:
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the other check starts CUDA
        multiprocessing.set_forkserver_preload(["polymoe.tune.trial", "polymoe.parallel.sharding", __name__])
        forkserver.ensure_running()


def run_job(plan: Plan, function: Callable[[], T], devices: Devices) -> T:
    timeout = timedelta(seconds=plan.config.parallel.timeout)
    return launch(
        function, plan.ranks, devices=devices, timeout=timeout, start_method="forkserver" if _FORKS else "spawn"
    )


def share_devices(plan: Plan, gpus: int) -> list[Devices]:
    """Those of each of the trials that run at once."""
    name, trials, ranks = plan.config.train.device, plan.settings.concurrent, plan.ranks
    if trials == 1 or not (name.startswith("cuda") or (name == "auto" and gpus)):
        return [name] * trials
    if name.startswith("cuda:"):
        raise UserError(
            f"train.device: found {name!r}, but concurrent trials need GPUs of their own. Use 'cuda', and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    if trials * ranks > gpus:
        raise UserError(
            f"tune.concurrent: {trials} trials need {trials * ranks} GPUs, and this host has {gpus}. Lower it."
        )
    return [[f"cuda:{trial * ranks + rank}" for rank in range(ranks)] for trial in range(trials)]


def run_trials(plan: Plan, slots: Sequence[Devices]) -> None:
    if len(slots) == 1:
        _work(plan, slots[0])
        return
    # Not threads: only a process's main thread can pass signals on to the ranks.
    with child_processes(partial(_be_worker, plan, slots), len(slots), "spawn") as (workers, _):
        for worker in workers:
            worker.join()
    if status := next((worker.exitcode for worker in workers if worker.exitcode), None):
        raise ChildProcessError(f"A process of the search ended with status {status}. Run the same command to resume.")


def _be_worker(plan: Plan, slots: Sequence[Devices], index: int) -> None:
    os.setpgrp()  # Ctrl-C would come twice, from the terminal and from the search, and end a trial unsaved
    start_importing()
    try:
        with suppress(KeyboardInterrupt):
            _work(plan, slots[index])
    except UserError as error:
        sys.exit(f"error: {error}")


def _work(plan: Plan, devices: Devices) -> None:
    with open_study(plan) as study:
        while (trial := study.take()) is not None:
            try:
                config = plan.trial_config(trial.number, trial.values)
                outcome = run_job(plan, partial(_be_rank, plan, trial.number, config), devices)
            except (UserError, RankFailed) as error:
                study.fail(trial.number, str(error))
            else:
                study.finish(trial.number, *outcome)


def _be_rank(plan: Plan, number: int, config: Config) -> Any:
    import torch

    from polymoe.ranks.collectives import Ranks
    from polymoe.tune.trial import run_trial

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // plan.settings.concurrent, 1))
    if Ranks.world().rank > 0:
        return run_trial(config, lambda *_: False)
    with open_study(plan) as study:

        def should_stop(step: int, metrics: dict[str, float], is_last: bool) -> bool:
            study.record(number, step, metrics)
            if is_doomed := not is_last and study.should_prune(number):
                study.doom(number)
            return is_doomed

        return run_trial(config, should_stop)
