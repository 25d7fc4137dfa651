"""Runs trials on this host: each in new processes, so that a crash ends only that trial and frees its memory."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.ranks.launch import RankFailed, launch
from polymoe.ranks.processes import child_processes, start_fork_server
from polymoe.tune.spec import SearchSpec
from polymoe.tune.study import open_study

T = TypeVar("T")
Devices = str | Sequence[str]

# Elsewhere, system libraries do not survive a fork.
_FORKS = sys.platform == "linux"


def start_importing() -> None:
    """Ranks are forked from a server that has imported everything, and has neither computed nor touched CUDA."""
    if _FORKS:
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the other check starts CUDA
        start_fork_server(["polymoe.tune.trial", "polymoe.parallel.sharding", __name__])


def run_job(spec: SearchSpec, function: Callable[[], T], devices: Devices) -> T:
    timeout = timedelta(seconds=spec.config.parallel.timeout)
    return launch(
        function, spec.ranks, devices=devices, timeout=timeout, start_method="forkserver" if _FORKS else "spawn"
    )


def share_devices(spec: SearchSpec, gpus: int) -> list[Devices]:
    """Returns the devices of each of the trials that run at once."""
    name, trials, ranks = spec.config.train.device, spec.settings.concurrent, spec.ranks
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


def run_trials(spec: SearchSpec, slots: Sequence[Devices]) -> None:
    from polymoe.run.forecast.resources import equal_share_of_host

    host_share = equal_share_of_host(len(slots))
    if len(slots) == 1:
        _run_pending(spec, slots[0], host_share)
        return
    # They are no threads, since only a process's main thread can pass signals on to the ranks.
    with child_processes(partial(_run_worker, spec, slots, host_share), len(slots), "spawn") as (workers, _):
        for worker in workers:
            worker.join()
    if status := next((worker.exitcode for worker in workers if worker.exitcode), None):
        raise ChildProcessError(f"A process of the search ended with status {status}. Run the same command to resume.")


def _run_worker(spec: SearchSpec, slots: Sequence[Devices], host_share: float, index: int) -> None:
    os.setpgrp()  # Ctrl-C would come twice, from the terminal and from the search, and end a trial unsaved
    start_importing()
    try:
        with suppress(KeyboardInterrupt):
            _run_pending(spec, slots[index], host_share)
    except UserError as error:
        sys.exit(f"error: {error}")


def _run_pending(spec: SearchSpec, devices: Devices, host_share: float) -> None:
    with open_study(spec) as study:
        for number, config in study.pending():
            try:
                outcome = run_job(spec, partial(_run_rank, spec, number, config, host_share), devices)
            except (UserError, RankFailed) as error:
                study.fail(number, str(error))
            else:
                study.finish(number, *outcome)


def _run_rank(spec: SearchSpec, number: int, config: Config, host_share: float) -> Any:
    import torch

    from polymoe.ranks.collectives import Ranks
    from polymoe.tune.trial import run_trial

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // spec.settings.concurrent, 1))
    if Ranks.world().rank > 0:
        return run_trial(config, lambda *_: False, host_share)
    with open_study(spec) as study:
        return run_trial(config, partial(study.report, number), host_share)
