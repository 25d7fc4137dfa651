import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import polymoe
from polymoe.ranks import launch as launching
from polymoe.ranks.collectives import LostRank, Ranks, waiting_for
from polymoe.ranks.failures import naming_lost_ranks
from polymoe.ranks.group import RankInfo, process_group
from polymoe.ranks.launch import RankFailed
from polymoe.ranks.logs import rank_log
from polymoe.ranks.processes import child_processes
from tests.helpers.processes import forked, is_alive, wait_until


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(launching, "_SECONDS_AFTER_FAILURE", 1)


def add_ranks(offset):
    world = Ranks.world()
    return world.rank, world.sum(torch.tensor(world.rank + offset)).item()


def test_two_jobs_run_at_once_although_the_inherited_port_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor() as pool:
        inherited = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        jobs = [pool.submit(forked, _Inheriting(inherited, partial(add_ranks, n)), 2) for n in (10, 20)]
        assert [job.result() for job in jobs] == [(0, 21), (0, 41)]


class _Inheriting:
    """Sets variables in a rank before it joins. A fork server's children have the server's environment."""

    def __init__(self, variables, function):
        self.arguments = variables, function

    def __reduce__(self):
        return _inherit, self.arguments


def _inherit(variables, function):
    os.environ.update(variables)
    return function


class _WithSixCores:
    def __reduce__(self):
        return _with_six_cores, ()


def _with_six_cores():
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(6)
    return torch.get_num_threads


def test_the_ranks_divide_the_threads():
    assert forked(_WithSixCores(), 2) == 3


def go_wrong(how):
    world = Ranks.world()
    if world.rank == 1:
        how()
    world.barrier("the test's barrier")


def divide_by_zero():
    return 1 / 0


def make_a_mistake():
    raise polymoe.UserError("some.key: wrong. Fix it.")


def misuse_a_collective():
    torch.distributed.all_gather([torch.ones(2)] * 3, torch.ones(1))


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (divide_by_zero, r"(?s)^Rank 1 failed:\nTraceback.*in divide_by_zero.*ZeroDivisionError: division by zero$"),
        (misuse_a_collective, r"(?s)^Rank 1 failed:\nTraceback.*in misuse_a_collective.*invalid tensor size"),
        (be_killed, r"^Rank 1 was killed by signal 9 .* memory runs out\.$"),
        (partial(os._exit, 3), r"^Rank 1 ended with status 3\.$"),
    ],
)
def test_a_failed_rank_is_named_and_the_others_are_not(how, expected):
    started = time.monotonic()
    with pytest.raises(RankFailed, match=expected) as failure:
        forked(partial(go_wrong, how), 3)
    assert "gave up" not in str(failure.value)
    assert time.monotonic() - started < 60


class _InterruptingItsStart:
    has_interrupted = False

    def __reduce__(self):
        if not self.has_interrupted:
            self.has_interrupted = True
            signal.raise_signal(signal.SIGINT)
        return partial, (wait_a_minute,)


def wait_a_minute(_index):
    time.sleep(60)


def test_a_signal_reaches_the_children_that_were_just_starting():
    statuses = []

    def run():
        with child_processes(_InterruptingItsStart(), 2, "forkserver") as (processes, _):
            for process in processes:
                process.join()
                statuses.append(process.exitcode)

    with pytest.raises(KeyboardInterrupt):
        run()
    assert statuses == [-signal.SIGTERM] * 2


class _FailingItsSecondStart:
    has_started = False

    def __reduce__(self):
        if self.has_started:
            raise BlockingIOError
        self.has_started = True
        return partial, (wait_a_minute,)


def test_a_start_that_fails_halfway_leaves_no_child():
    earlier = set(multiprocessing.active_children())
    with pytest.raises(BlockingIOError), child_processes(_FailingItsSecondStart(), 2, "forkserver"):
        pass
    assert set(multiprocessing.active_children()) <= earlier


class _DyingWhileOthersConnect:
    def __reduce__(self):
        return _die_while_others_connect, ()


def _die_while_others_connect():
    def connect(*_, rank, **__):
        if rank == 1:
            be_killed()
        raise RuntimeError("Gloo connectFullMesh failed: Connection closed by peer")

    torch.distributed.init_process_group = connect
    return print


def test_a_rank_that_dies_while_the_others_connect_is_the_one_named():
    with pytest.raises(RankFailed, match=r"^Rank 1 was killed by signal 9"):
        forked(_DyingWhileOthersConnect(), 3)


def test_one_ranks_mistake_is_raised_as_it_is():
    with pytest.raises(polymoe.UserError, match=r"^some\.key: wrong\. Fix it\.$"):
        forked(partial(go_wrong, make_a_mistake), 2)


def hang_under_fsdp(in_backward):
    model = nn.Linear(4, 4)
    polymoe.parallelize(model, shard=True)
    model(torch.ones(4)).sum().backward()
    if Ranks.world().rank == 1 and not in_backward:
        hang()
    loss = model(torch.ones(4)).sum()
    if Ranks.world().rank == 1:
        hang()
    loss.backward()


def hang_before_a_plain_collective():
    if Ranks.world().rank == 1:
        hang()
    torch.distributed.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (partial(go_wrong, hang), "the test's barrier"),
        pytest.param(partial(hang_under_fsdp, False), "FSDP's all_gather", marks=pytest.mark.slow),
        (partial(hang_under_fsdp, True), "FSDP's reduce_scatter"),
        pytest.param(hang_before_a_plain_collective, "`torch.distributed.all_reduce", marks=pytest.mark.slow),
    ],
)
def test_a_hung_rank_ends_the_job_with_the_operation_and_its_own_place(function, operation):
    expected = rf"(?s)^Rank 0 gave up waiting for {operation}.*Timed out.*Rank 1 did not answer.* in hang\n"
    with pytest.raises(RankFailed, match=expected):
        forked(function, 2, timeout=timedelta(seconds=4))


def abort_like_a_watchdog():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"  what():  Watchdog caught collective operation timeout\n")
    os.write(2, b"Exception raised from checkTimeout\n" + b"frame #0: c10::Error::Error\n" * 20)
    os.abort()


def wait_under_a_watchdog(how, path):
    with rank_log(path):
        with rank_log():
            print("in a log that is closed again")
        Ranks.world().barrier("the test's barrier")
        if Ranks.world().rank == 1:
            how()
        threading.Timer(0.1, abort_like_a_watchdog).start()
        time.sleep(600)


@pytest.mark.parametrize("name", [None, "log.txt"])
def test_after_an_abort_its_reason_and_the_place_of_the_hung_rank_are_shown(tmp_path, name):
    expected = (
        r"(?s)^Rank 0 was killed by signal 6 .* in wait_under_a_watchdog\n"
        r".*Its log ends with:\s+what\(\):  Watchdog caught collective operation timeout\n"
        r"On GPUs, .*Rank 1 did not answer.* in hang\n"
    )
    with pytest.raises(RankFailed, match=expected):
        forked(partial(wait_under_a_watchdog, hang, name and tmp_path / name), 2)


def test_a_rank_that_was_killed_is_named_before_one_that_was_aborted_for_it():
    with pytest.raises(RankFailed, match=r"^Rank 1 was killed by signal 9"):
        forked(partial(wait_under_a_watchdog, be_killed, None), 2)


@pytest.mark.parametrize(
    ("error", "is_own"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (torch.AcceleratorError("an illegal memory access was encountered"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), True),
        (torch.distributed.DistBackendError("ncclUnhandledCudaError: Call to CUDA function failed."), True),
        (torch.distributed.DistBackendError("ncclRemoteError: A call failed possibly due to a network error"), False),
    ],
)
def test_a_fault_of_the_own_device_comes_through_a_collective_as_itself(monkeypatch, error, is_own):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    for naming in (waiting_for, naming_lost_ranks):
        with pytest.raises(type(error) if is_own else LostRank) as raised, naming("a sum"):
            raise error
        assert (raised.value is error) == is_own


def test_a_rank_joins_with_its_gpu_as_the_current_one_and_connects_at_once(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, getattr(calls, name))
    with process_group(torch.distributed.HashStore(), RankInfo(0, 1, 0, 1), "cuda:3", timedelta(seconds=9)):
        current, joining = calls.mock_calls
    assert current.args[0] == joining.kwargs["device_id"] == torch.device("cuda:3")


def die_during_a_plain_collective():
    if Ranks.world().rank == 1:
        be_killed()
    torch.distributed.all_reduce(torch.ones(1), async_op=True).wait()


def test_a_rank_that_loses_another_in_a_plain_collective_is_not_blamed():
    with pytest.raises(RankFailed, match=r"^Rank 1 was killed by signal 9"):
        forked(die_during_a_plain_collective, 2)


def test_a_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, value in {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    rank_info = RankInfo.from_environment()
    assert [rank_info.device(name) for name in ("auto", "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(polymoe.UserError, match="device: found 'cuda:0', but each rank needs a GPU of its own"):
        rank_info.device("cuda:0")
    with pytest.raises(polymoe.UserError, match="device: this host has 2 GPUs, and its ranks need 3"):
        RankInfo(0, 3, 0, 3).device("auto")


@pytest.mark.slow
def test_no_rank_outlives_a_killed_launcher(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, pathlib, time\n"
        "from polymoe.ranks.launch import launch\n"
        "def stay():\n"
        "    pathlib.Path(f'{os.getpid()}.pid').touch()\n"
        "    time.sleep(600)\n"
        "if __name__ == '__main__':\n"
        "    launch(stay, 2, devices='cpu')\n"
    )
    with subprocess.Popen([sys.executable, "job.py"], cwd=tmp_path, env=os.environ | {"TMPDIR": tmp_path}) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        finally:
            launcher.kill()
    wait_until(lambda: not any(is_alive(int(path.stem)) for path in tmp_path.glob("*.pid")), seconds=10)
