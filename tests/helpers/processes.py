"""For tests that start jobs and watch their processes."""

import time
from functools import partial
from pathlib import Path

import tests.helpers.ranks  # noqa: F401  (it tells the fork server what to import)
from polymoe.ranks.launch import launch

forked = partial(launch, devices="cpu", start_method="forkserver")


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
