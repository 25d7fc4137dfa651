"""The ranks that work on one config, and their one folder."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.parallel.failures import naming_lost_ranks
from polymoe.parallel.group import Seat, environment_store, process_group
from polymoe.parallel.lockstep import failing_together
from polymoe.parallel.ranks import Ranks
from polymoe.store.folder import RunFolder


@contextmanager
def joined(config: Config) -> Iterator[Ranks]:
    """All ranks: those of the process group that exists, or else those that `torchrun` started, or else this one."""
    with ExitStack() as stack:
        if dist.is_available() and not dist.is_initialized() and (seat := Seat.from_environment()) is not None:
            device, timeout = seat.device(config.train.device), config.parallel.timeout
            stack.enter_context(process_group(environment_store(), seat, device, timedelta(seconds=timeout)))
        with naming_lost_ranks():
            yield Ranks.world()


@contextmanager
def shared_folder(output: Path, world: Ranks) -> Iterator[RunFolder]:
    """Rank 0 names and claims it. Every rank must see it, since each writes its own part of a checkpoint."""
    output, name = world.broadcast((output, f".visible-{secrets.token_hex(8)}"), "rank 0 to name the run folder")
    folder, mark = RunFolder(output), output / name
    with ExitStack() as claim:
        with ExitStack() as marked:
            with failing_together(world, "opening the run folder"):
                if world.rank == 0:
                    claim.enter_context(folder.claimed())
                    for leftover in output.glob(".visible-" + "[0-9a-f]" * 16):  # of a process that was killed here
                        leftover.unlink()
                    mark.touch()
                    marked.callback(mark.unlink)
            seen = world.gather(_is_visible(mark), "the other ranks to find the run folder")
        if not all(seen):
            raise UserError(
                f"output: rank {seen.index(False)} does not see the folder {output} of rank 0. Training needs it on a "
                "file system that all hosts share, under the same path."
            )
        yield folder


def _is_visible(path: Path) -> bool:
    with suppress(OSError):  # NFS remembers that a name was missing until its folder is read again
        next(path.parent.parent.iterdir(), None)
    return path.exists()
