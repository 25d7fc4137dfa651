"""Writes checkpoints in the background, one at a time."""

from collections.abc import Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from polymoe.config import Config
from polymoe.evidence.history import History
from polymoe.ranks.collectives import LostRank, Ranks
from polymoe.ranks.failures import naming_lost_ranks, on_first_rank
from polymoe.run.checkpoint.tensor_files import finish_saving, start_saving
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoints, write_record

# Once a rank is lost, a write can hardly end well. This is only the time to learn whether it was the cause.
_SECONDS_AFTER_LOSS = 2


class Provenance(NamedTuple):
    """What every checkpoint of a run records of its settings, its base and its data."""

    settings: dict[str, Any]
    state: dict[str, Any]


class Saver:
    """All ranks call each method together. They all write tensors; rank 0 adds the rest and makes it whole."""

    def __init__(
        self, checkpoints: Checkpoints, keep: int, world: Ranks, writers: Ranks, provenance: Provenance
    ) -> None:
        self._checkpoints, self._keep, self._provenance = checkpoints, keep, provenance
        self._world, self._writers = world, writers
        self._saving: futures.Future[Any] | None = None
        self._draft = ExitStack()  # closing it gives the checkpoint its name, and an error inside it removes the draft

    def start(
        self, step: int, eval_loss: float | None, state: dict[str, Any], tensors: dict[str, Tensor], history: History
    ) -> None:
        """Returns as soon as everything is copied."""
        assert self._saving is None
        self._path = self._checkpoints.path(step)
        draft = on_first_rank(
            self._world, "beginning a checkpoint", lambda: self._draft.enter_context(self._checkpoints.adding(step))
        )
        rest = deepcopy((self._provenance.state | state, history)) if self._world.rank == 0 else ()
        commit = partial(self._commit, draft, step, eval_loss, *rest)
        self._saving = start_saving(tensors, draft, self._writers, commit)

    def collect(self, wait: bool) -> Path | None:
        """Returns the checkpoint that has become whole since the last call, or raises what its writing has raised."""
        if self._saving is None:
            return None
        is_writing = torch.tensor(int(not self._saving.done()), device="cpu")
        has_failed = not is_writing and self._saving.exception() is not None
        if not (wait or has_failed) and self._world.max(is_writing, "the other ranks to finish the step").item():
            return None
        futures.wait([self._saving])
        saving, self._saving = self._saving, None
        with self._draft:
            finish_saving(saving, self._writers)
        return self._path

    def finish_after(self, cause: BaseException) -> None:
        """A failing run still leaves the checkpoint that it had begun. This needs no other rank to call it."""
        is_lost = isinstance(cause, LostRank)
        if self._saving is None:
            self._draft.__exit__(type(cause), cause, None)
        elif futures.wait([self._saving], _SECONDS_AFTER_LOSS if is_lost else None).done:
            try:
                self.collect(wait=True)
            except LostRank:
                pass
            except Exception as error:
                if is_lost:
                    raise
                cause.add_note(f"Writing {self._path} failed too: {error!r}")

    def _commit(
        self,
        draft: Path,
        step: int,
        eval_loss: float | None,
        state: dict[str, Any],
        history: History,
        checksums: dict[str, int],
    ) -> None:
        with self._draft:
            history.save(draft / MONITOR_FILE)
            write_record(draft, step, eval_loss, state, self._provenance.settings, checksums)
        self._checkpoints.prune(self._keep)


@contextmanager
def open_saver(checkpoints: Checkpoints, config: Config, world: Ranks, provenance: Provenance) -> Iterator[Saver]:
    # On the group of the training step, the two threads' collectives would meet in another order on each rank.
    timeout = timedelta(seconds=config.parallel.timeout)
    group: Any = None if world.group is None else dist.new_group(backend="gloo", timeout=timeout)
    saver = Saver(checkpoints, config.checkpoint.keep, world, Ranks(group), provenance)
    try:
        with naming_lost_ranks():
            yield saver
    except BaseException as error:
        saver.finish_after(error)
        raise
    if group is not None:
        world.barrier("the other ranks to finish the last checkpoint")
        dist.destroy_process_group(group)
