"""For tests that start jobs and watch their processes."""

import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path

from polymoe.ranks.launch import launch

# Ranks are forked from a server that has done the slow imports once.
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "hypothesis",
        "polymoe.run.train.train",
        "polymoe.parallel.sharding",
        "polymoe.report.heatmaps",
        "transformers.models.granitemoe.modeling_granitemoe",
        "tests.helpers.ranks",
    ]
)
forked = partial(launch, devices="cpu", start_method="forkserver")


def polymoe_command(*arguments):
    return [sys.executable, "-m", "polymoe", *map(str, arguments)]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
