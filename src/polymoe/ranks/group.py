"""Makes this process a rank: its device, its share of the cores, and the default process group."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from polymoe.errors import UserError
from polymoe.ranks.collectives import LostRank, waiting_for

# Processes start at very different speeds, so a short time-out for collectives must not apply to their rendezvous.
_LEAST_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_groups_made = itertools.count()


@dataclass(frozen=True)
class RankInfo:
    """This is a rank's place in the job, and among the ranks on its host."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "RankInfo | None":
        """Reads the variables that `torchrun` sets. A process that is no rank of a job gets None."""
        if "RANK" not in os.environ or _number("WORLD_SIZE", 1) < 2:
            return None
        return cls(
            _number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)
        )

    def device(self, name: str) -> str:
        """Turns `train.device`, which is the same on every rank, into this rank's device."""
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        kind, _, index = name.partition(":")
        if kind != "cuda":
            return name
        if index and (self.local_size > 1 or not index.isdecimal()):
            raise UserError(
                f"train.device: found {name!r}, but each rank needs a GPU of its own. Use 'cuda', and choose the GPUs "
                "with CUDA_VISIBLE_DEVICES."
            )
        number = int(index or self.local_rank)
        if (count := torch.cuda.device_count()) < (needed := max(self.local_size, number + 1)):
            raise UserError(
                f"train.device: this host has {count} GPUs, and its ranks need {needed}. Start fewer, or use 'cpu'."
            )
        return f"cuda:{number}"


def _number(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise UserError(f"{variable}: found {os.environ[variable]!r}. Set it to a number, or unset it.") from None


@cache
def environment_store() -> dist.Store:
    """The ranks of a `torchrun` job meet in this store. It stays open, since a script may train more than once."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(f"{missing[0]}: not set, though RANK and WORLD_SIZE are. Use torchrun, or unset those.")
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"polymoe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def process_group(store: dist.Store, rank_info: RankInfo, device: str, timeout: timedelta) -> Iterator[None]:
    """After a failure the group is left as it is: closing it would wait for collectives that never end."""
    gpu = torch.device(device) if device.startswith("cuda") else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    store = dist.PrefixStore(f"group-{next(_groups_made)}", store)
    _store_barrier(store, rank_info, "start", timeout)
    backend = "gloo" if gpu is None else "cpu:gloo,cuda:nccl"
    # Ranks finish connecting at different times, so one may already have died while another is still at it.
    with waiting_for(f"all {rank_info.size} ranks to connect", rank_info.rank):
        # Given the device, NCCL connects at once, so that a fault in its set-up shows before the model loads.
        dist.init_process_group(
            backend, store=store, rank=rank_info.rank, world_size=rank_info.size, timeout=timeout, device_id=gpu
        )
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads // rank_info.local_size, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
    # Closing a connection drops what the other side has yet to read. The store may go with the first rank.
    with suppress(LostRank):
        _store_barrier(store, rank_info, "end", timeout)
    dist.destroy_process_group()


def _store_barrier(store: dist.Store, rank_info: RankInfo, event: str, timeout: timedelta) -> None:
    with waiting_for(f"all {rank_info.size} ranks to {event}", rank_info.rank):
        if store.add(f"at-{event}", 1) == rank_info.size:
            store.set(f"all-at-{event}", "")
        store.wait([f"all-at-{event}"], max(timeout, _LEAST_RENDEZVOUS_TIMEOUT))
