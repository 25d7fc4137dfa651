"""Writes checkpoints in the background, one at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from polymoe.evidence.history import History
from polymoe.ranks.collectives import LostRank, Ranks
from polymoe.ranks.failures import naming_lost_ranks
from polymoe.run.checkpoint.tensor_files import expect_no_group, save_tensors, snapshot
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoints, checksums

# Once a rank is lost, a write can hardly end well. This is only the time to learn whether it was the cause.
_SECONDS_AFTER_LOSS = 2


class Saver:
    """All ranks call each method together. They all write tensors; rank 0 adds the rest and makes it whole."""

    def __init__(self, checkpoints: Checkpoints, keep: int, writers: Ranks, settings: dict[str, Any] | None) -> None:
        self._checkpoints, self._keep, self._writers, self._world = checkpoints, keep, writers, Ranks.world()
        self._settings = settings
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(
        self, step: int, eval_loss: float | None, state: dict[str, Any], tensors: dict[str, Tensor], history: History
    ) -> None:
        """Returns as soon as everything is copied."""
        assert self._thread is None
        copies = snapshot(tensors, self._world)
        if self._world.rank == 0:
            work = partial(self._lead, step, eval_loss, deepcopy(state), copies, deepcopy(history))
        else:
            work = partial(self._follow, copies)
        expect_no_group()
        self._path = self._checkpoints.path(step)
        self._thread = threading.Thread(target=self._write, args=(work,), name="polymoe-checkpoint", daemon=True)
        self._thread.start()

    def collect(self, wait: bool) -> Path | None:
        """The checkpoint that has become whole since the last call, if any. Raises what its writing has raised."""
        if self._thread is None:
            return None
        if wait:
            self._thread.join()
        elif self._error is None:
            is_writing = torch.tensor(int(self._thread.is_alive()), device="cpu")
            if self._world.max(is_writing, "the other ranks to finish the step").item():
                return None
        self._thread, error = None, self._error
        if error is not None:
            raise error
        return self._path

    def finish_after(self, cause: BaseException) -> None:
        """A failing run still leaves the checkpoint that it had begun. This needs no other rank to call it."""
        if self._thread is None:
            return
        is_lost = isinstance(cause, LostRank)
        self._thread.join(_SECONDS_AFTER_LOSS if is_lost else None)
        if self._error is not None and not isinstance(self._error, LostRank):
            if is_lost:
                raise self._error
            cause.add_note(f"Writing {self._path} failed too: {self._error!r}")

    def _write(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._writers.barrier("rank 0 to complete a checkpoint")
        except BaseException as error:
            self._error = error

    def _lead(
        self, step: int, eval_loss: float | None, state: dict[str, Any], tensors: dict[str, Tensor], history: History
    ) -> None:
        def fill(draft: Path) -> dict[str, int]:
            self._writers.broadcast(draft, "the other ranks to begin a checkpoint")
            known = self._write_own(tensors, draft)
            history.save(draft / MONITOR_FILE)
            return known

        self._checkpoints.add(step, eval_loss, state, fill, self._settings)
        self._checkpoints.prune(self._keep)

    def _follow(self, tensors: dict[str, Tensor]) -> None:
        self._write_own(tensors, self._writers.broadcast(Path(), "rank 0 to begin a checkpoint"))

    def _write_own(self, tensors: dict[str, Tensor], draft: Path) -> dict[str, int]:
        """Rank 0 gets the checksums. Each rank takes that of its own file, which its host still has in memory."""
        save_tensors(tensors, draft, self._writers)
        own = checksums(draft.glob(f"__{self._writers.rank}_*"))
        parts = self._writers.gather_on_first(own, "the other ranks' checksums")
        return {name: value for part in parts for name, value in part.items()}


@contextmanager
def open_saver(
    checkpoints: Checkpoints, keep: int, timeout: timedelta, settings: dict[str, Any] | None = None
) -> Iterator[Saver]:
    # On the group of the training step, the two threads' collectives would meet in another order on each rank.
    group: Any = dist.new_group(backend="gloo", timeout=timeout) if Ranks.world().size > 1 else None
    saver = Saver(checkpoints, keep, Ranks(group), settings)
    try:
        with naming_lost_ranks():
            yield saver
    except BaseException as error:
        saver.finish_after(error)
        raise
    if group is not None:
        Ranks.world().barrier("the other ranks to finish the last checkpoint")
        dist.destroy_process_group(group)
