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
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
_LOG_BYTES, _LOG_LINES = 1 << 16, 5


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
    hung = {rank: process for rank, process in silent.items() if process.exitcode is None}
    if deaths := {rank: process.exitcode for rank, process in silent.items() if process.exitcode}:
        return RankFailed(_describe_deaths(job, deaths, hung))
    if stop := next((ending for ending in endings if ending.kind == "stop"), None):
        return exit_for(stop.detail)
    return RankFailed("\n".join([endings[0].detail, *_places(job, hung)]))


def _describe_deaths(job: _LaunchedJob, statuses: Mapping[int, int], hung: Mapping[int, Any]) -> str:
    """NCCL's watchdog aborts the ranks that wait, and not the one that they wait for. So an abort comes last."""
    rank = min(statuses, key=lambda rank: statuses[rank] == -signal.SIGABRT)
    parts = [f"Rank {rank} {_cause_of_death(statuses[rank])}", _stack(job, rank)]
    if statuses[rank] == -signal.SIGABRT:
        parts.append(_end_of_log(job, rank))
        if hung:
            parts.append("On GPUs, NCCL aborts a rank that has waited too long, so the cause may be on another rank.")
        parts += _places(job, hung)
    return "\n".join(filter(None, parts))


def _places(job: _LaunchedJob, hung: Mapping[int, Any]) -> list[str]:
    for process in hung.values():
        with suppress(ProcessLookupError):  # its own watchdog may have ended it meanwhile
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.5 if hung else 0)
    return [f"Rank {rank} did not answer.\n{_stack(job, rank)}".rstrip() for rank in hung]


def _end_of_log(job: _LaunchedJob, rank: int) -> str:
    """PyTorch follows the reason for an abort with a C++ stack, which is left out."""
    try:
        with max(job.file(rank, "logs").iterdir(), key=lambda path: int(path.name)).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except (OSError, ValueError):  # no log was open, so the reason is on the console
        return ""
    lines = [line for line in lines if line.strip() and not line.startswith(("frame #", "Exception raised from"))]
    return "\n  ".join(["Its log ends with:", *lines[-_LOG_LINES:]]) if lines else ""


def _cause_of_death(status: int) -> str:
    if status > 0:
        return f"ended with status {status}."
    hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _stack(job: _LaunchedJob, rank: int) -> str:
    path = job.file(rank, "stack")
    return path.read_text(errors="replace").rstrip() if path.exists() else ""


def _run_rank(job: _LaunchedJob, rank: int) -> None:
    stack = os.open(job.file(rank, "stack"), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=True)  # a crash may be on a thread that runs no Python, as NCCL's is
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    os.environ.update(loopback_only())

    import torch.distributed as dist

    from polymoe.ranks.collectives import LostRank
    from polymoe.ranks.failures import naming_lost_ranks
    from polymoe.ranks.group import RankInfo, process_group
    from polymoe.ranks.logs import show_logs_in

    try:
        show_logs_in(job.file(rank, "logs"))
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
