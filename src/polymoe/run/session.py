"""Opens a job."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together, naming_lost_ranks
from polymoe.ranks.group import RankInfo, environment_store, process_group
from polymoe.run.checkpoint.base_model import require_same_weights
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.forecast.resources import host_key
from polymoe.run.model_spec import ModelSpec
from polymoe.run.placement import Placement
from polymoe.store.folder import RunFolder


@contextmanager
def joined(config: Config) -> Iterator[Ranks]:
    """All ranks: those of the process group that exists, or else those that `torchrun` started, or else this one."""
    with ExitStack() as stack:
        if dist.is_available() and not dist.is_initialized() and (rank_info := RankInfo.from_environment()) is not None:
            device, timeout = rank_info.device(config.train.device), config.parallel.timeout
            stack.enter_context(process_group(environment_store(), rank_info, device, timedelta(seconds=timeout)))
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


class ModelSource:
    """Creating it makes the checks that need no weights and no other rank."""

    def __init__(self, config: Config, run: Path | None, best: bool) -> None:
        # Exchange dropout would give tokens to other experts than they chose.
        self.placement = Placement.choose(config.train, config.parallel.model_copy(update={"exchange_dropout": 0.0}))
        self.saved = None if run is None else SavedModel.open(run, best)
        self.spec = self.saved.spec if self.saved else ModelSpec.read(config.model, config.train.seed)
        self.placement.check(self.spec)

    def require_same_on_all_ranks(self) -> None:
        steps = Ranks.world().gather(self.saved and self.saved.checkpoint.step, "the other ranks' checkpoints")
        if len(set(steps)) > 1:
            raise UserError(f"--checkpoint: the ranks have found the steps {steps}. Give every host the same run.")

    def place(self, tasks: Sequence[str]) -> LanguageModel:
        if self.saved is not None:
            _verify_on_each_host(self.saved)
            return self.saved.place(self.placement, tasks)
        return self.placement.place(self.placement.build(self.spec), tasks)


def _verify_on_each_host(saved: SavedModel) -> None:
    """Each may have a copy of its own. The ranks that read the same one share the work."""
    world, own = Ranks.world(), (host_key(), saved.checkpoint.path)
    readers = [rank for rank, copy in enumerate(world.gather(own, "the other ranks' checkpoints")) if copy == own]
    with failing_together(world, "verifying the checkpoint"):
        saved.checkpoint.verify_contents(readers.index(world.rank), len(readers))
        if world.rank == readers[0]:
            require_same_weights(saved.spec, saved.checkpoint)
