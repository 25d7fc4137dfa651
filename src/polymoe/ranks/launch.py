"""Runs a function on several ranks of this host, and finds the rank that a failure began on.

PyTorch starts the processes, but its `join` is not used. That blames the first process to exit, which may only have
lost another, and its SIGTERM would make the rest announce a checkpoint. Importing this module loads no torch.
"""

import faulthandler
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from polymoe.errors import UserError
from polymoe.ranks.processes import child_processes, exit_at_once, exit_for, loopback_only

T = TypeVar("T")

# After one rank has ended badly, the others get this long to write their logs, or to finish an orderly stop.
_SECONDS_AFTER_FAILURE, _SECONDS_AFTER_STOP = 5, 30


class RankFailed(RuntimeError):
    """The message has the rank's number and its own traceback."""


def launch(
    function: Callable[[], T],
    ranks: int,
    *,
    devices: str | Sequence[str] = "auto",
    timeout: timedelta = timedelta(minutes=30),
    start_method: Literal["spawn", "forkserver"] = "spawn",
) -> T:
    """Calls `function` in `ranks` new processes that form the default process group, and returns rank 0's result.

    It needs no particular port and no name server. The ranks end with this process, and get its signals as SIGTERM.
    A rank's `UserError` is raised here as it is, and any other failure as `RankFailed`.

    Args:
        function: must be picklable, such as a `functools.partial` of an importable function. So must its result.
        devices: a value of `train.device`, or each rank's own, such as `["cuda:2", "cuda:3"]`.
        timeout: for each collective.
    """
    if ranks < 1 or not (isinstance(devices, str) or len(devices) == ranks):
        raise UserError(f"launch: found {ranks} ranks and devices={devices!r}. Give one device for each rank.")
    with tempfile.TemporaryDirectory(prefix="polymoe-") as name:
        job = _LaunchedJob(pickle.dumps(function), ranks, devices, timeout, Path(name))
        with child_processes(partial(_run_rank, job), ranks, start_method) as (processes, signals):
            _wait(job, processes)
            if (failure := _failure(job, processes, signals)) is not None:
                raise failure
        return pickle.loads(job.file(0, "result").read_bytes())


@dataclass(frozen=True)
class _LaunchedJob:
    function: bytes  # unpickling imports for seconds, so a rank does it only once it would end with its launcher
    size: int
    devices: str | Sequence[str]
    timeout: timedelta
    folder: Path

    def file(self, rank: int, kind: str) -> Path:
        return self.folder / f"{rank}.{kind}"

    def endings(self) -> list["_RankExit"]:
        """The earliest comes first."""
        return sorted(pickle.loads(path.read_bytes()) for path in self.folder.glob("*.ending"))


class _RankExit(NamedTuple):
    time: float
    rank: int
    kind: Literal["mistake", "failure", "lost", "stop"]
    detail: Any  # the message, or the number of the signal


def _wait(job: _LaunchedJob, processes: Sequence[Any]) -> None:
    """Waits until all ranks have ended, or until a grace period after the first has ended badly."""
    deadline = None
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if deadline is None and any(process.exitcode for process in processes):
            is_stop = any(ending.kind == "stop" for ending in job.endings())
            deadline = time.monotonic() + (_SECONDS_AFTER_STOP if is_stop else _SECONDS_AFTER_FAILURE)
        if not wait(running, None if deadline is None else max(deadline - time.monotonic(), 0)):
            break


def _failure(job: _LaunchedJob, processes: Sequence[Any], signals: Sequence[int]) -> BaseException | None:
    """An exception comes before a death, and either comes before the ranks that only waited in vain."""
    if not any(process.exitcode for process in processes):
        return None
    endings = job.endings()
    for _, rank, kind, detail in endings:
        if kind in ("mistake", "failure"):
            return UserError(detail) if kind == "mistake" else RankFailed(f"Rank {rank} failed:\n{detail}")
    if signals:
        return None  # the caller acts on them
    silent = {rank: process for rank, process in enumerate(processes) if all(e.rank != rank for e in endings)}
    for rank, process in silent.items():
        if process.exitcode:
            return RankFailed(f"Rank {rank} {_cause_of_death(process.exitcode)}\n{_stack(job, rank)}".rstrip())
    if stop := next((ending for ending in endings if ending.kind == "stop"), None):
        return exit_for(stop.detail)
    hung = {rank: process for rank, process in silent.items() if process.exitcode is None}
    for process in hung.values():
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.5 if hung else 0)
    places = [f"Rank {rank} did not answer.\n{_stack(job, rank)}".rstrip() for rank in hung]
    return RankFailed("\n".join([endings[0].detail, *places]))


def _cause_of_death(status: int) -> str:
    if status > 0:
        return f"ended with status {status}."
    hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _stack(job: _LaunchedJob, rank: int) -> str:
    path = job.file(rank, "stack")
    return path.read_text(errors="replace") if path.exists() else ""


def _run_rank(job: _LaunchedJob, rank: int) -> None:
    stack = os.open(job.file(rank, "stack"), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    os.environ.update(loopback_only())

    import torch.distributed as dist

    from polymoe.ranks.collectives import LostRank
    from polymoe.ranks.failures import naming_lost_ranks
    from polymoe.ranks.group import RankInfo, process_group

    try:
        function, rank_info = pickle.loads(job.function), RankInfo(rank, job.size, rank, job.size)
        device = rank_info.device(job.devices) if isinstance(job.devices, str) else job.devices[rank]
        store = dist.FileStore(str(job.folder / "rendezvous"), -1)
        with process_group(store, rank_info, device, job.timeout), naming_lost_ranks():
            result = function()
        if rank == 0:
            job.file(0, "result").write_bytes(pickle.dumps(result))
    except UserError as error:
        _end(job, rank, "mistake", str(error))
    except LostRank as error:
        _end(job, rank, "lost", str(error))
    except KeyboardInterrupt:
        _end(job, rank, "stop", signal.SIGINT)
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (128 + signal.SIGTERM, 128 + signal.SIGHUP):
            _end(job, rank, "stop", int(error.code) - 128)
        _end(job, rank, "failure", traceback.format_exc().rstrip())


def _end(job: _LaunchedJob, rank: int, kind: Any, detail: Any) -> NoReturn:
    job.file(rank, "draft").write_bytes(pickle.dumps(_RankExit(time.monotonic(), rank, kind, detail)))
    job.file(rank, "draft").rename(job.file(rank, "ending"))
    exit_at_once(1)
