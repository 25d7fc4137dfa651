"""Runs a plain function on several gloo ranks. They are forked from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "hypothesis",
        "polymoe.run.train.train",
        "polymoe.parallel.sharding",
        "transformers.models.granitemoe.modeling_granitemoe",
        "tests.helpers.ranks",
    ]
)
TIMEOUT = timedelta(seconds=120)


def _rank(rank, size, folder, environment, call):
    os.environ.update(environment)
    try:
        function, args, kwargs = pickle.loads(call)
        warnings.simplefilter("error")
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", TIMEOUT, size, rank)
        torch.manual_seed(0)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        sys.exit(1)


def run_ranks(size, function, *args, **kwargs):
    """Returns each rank's result. `function` must be importable. If a rank fails, the others are ended."""
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), pickle.dumps((function, args, kwargs))
        processes = [
            _CONTEXT.Process(target=_rank, args=(r, size, folder, dict(os.environ), call)) for r in range(size)
        ]
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                if any(process.exitcode for process in processes):
                    break
                wait(running)
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        codes = [process.exitcode for process in processes]
        assert not any(codes), "\n".join([f"exit codes {codes}", *(path.read_text() for path in errors)])
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]
