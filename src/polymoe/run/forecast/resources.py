"""The memory that a rank may use. It has several limits, and shares each with some of the other ranks."""

import math
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from polymoe.kernels.devices import free_gpu_bytes
from polymoe.ranks.collectives import Ranks

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a line's controllers, for cgroup v2 and v1: the limit, the usage, and the prefix of the totals in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Pool(NamedTuple):
    """Memory that all ranks with the same `key` draw on."""

    key: tuple[object, ...]
    name: str
    on_host: bool
    free: int
    ceiling: float  # what could be had if all other programs ended, with swap


def shares_host(device: torch.device) -> bool:
    """Only CUDA's memory is counted apart. Apple's GPUs have none of their own."""
    return device.type != "cuda"


def free_bytes(device: torch.device, world: Ranks) -> int:
    """This rank's equal share of what is free now on its device. Call it on all ranks together."""
    own = [pool for pool in pools(device) if pool.on_host == shares_host(device)]
    users = Counter(pool.key for theirs in world.gather(own, "the other ranks' free memory") for pool in theirs)
    return min(pool.free // users[pool.key] for pool in own)


def equal_share_of_host(jobs: int) -> float:
    """Returns what each of so many jobs may count on. Call it before any has started."""
    return math.inf if jobs == 1 else free_bytes(torch.device("cpu"), Ranks()) / jobs


def host_key() -> tuple[object, ...]:
    """Names alone would not do: the hosts of some clusters are all called localhost."""
    return socket.gethostname(), psutil.boot_time()


def pools(device: torch.device) -> list[Pool]:
    host, memory = host_key(), psutil.virtual_memory()
    swap = psutil.swap_memory().total if psutil.LINUX else math.inf  # other systems add swap as it is needed
    found = [Pool(host, "this host", True, memory.available, memory.total + swap)]
    for group, limit, used in _cgroup_limits():
        if limit < memory.total:
            found.append(Pool((*host, group), "this job's cgroup", True, max(limit - used, 0), limit + swap))
    if not shares_host(device):
        key = (*host, str(torch.cuda.get_device_properties(device).uuid), device.index)  # slices of a GPU share a UUID
        found.append(Pool(key, str(device), False, free_gpu_bytes(device), torch.cuda.mem_get_info(device)[1]))
    return found


def _cgroup_limits() -> Iterator[tuple[int, int, int]]:
    """For this process's group and each one above it: its inode, which is the same in every container, its limit,
    and its usage without the file cache that the kernel would give up."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controllers]
        for place in (Path(path), *Path(path).parents):
            group = _CGROUPS / controllers / place.relative_to("/")
            with suppress(OSError, ValueError):  # a container sees only some of the groups, and no limit reads "max"
                limit, used = (int((group / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield group.stat().st_ino, limit, used - cache
