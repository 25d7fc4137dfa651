"""The model that `eval`, `predict` and `inspect` look at: the config's own, or a run's checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from polymoe.config import Config
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.parallel.lockstep import failing_together
from polymoe.parallel.ranks import Ranks
from polymoe.run.resources import host_key
from polymoe.run.resume_base import require_same_weights
from polymoe.run.saved_model import SavedModel
from polymoe.run.setup import Blueprint, Placement


class ModelSource:
    """Creating it makes the checks that need no weights and no other rank."""

    def __init__(self, config: Config, run: Path | None, best: bool) -> None:
        # Exchange dropout would give tokens to other experts than they chose.
        self.placement = Placement.choose(config.train, config.parallel.model_copy(update={"exchange_dropout": 0.0}))
        self.saved = None if run is None else SavedModel.open(run, best)
        self.blueprint = self.saved.blueprint if self.saved else Blueprint.read(config.model, config.train.seed)
        self.placement.check(self.blueprint)

    def require_same_on_all_ranks(self) -> None:
        steps = Ranks.world().gather(self.saved and self.saved.checkpoint.step, "the other ranks' checkpoints")
        if len(set(steps)) > 1:
            raise UserError(f"--checkpoint: the ranks have found the steps {steps}. Give every host the same run.")

    def place(self, tasks: Sequence[str]) -> LanguageModel:
        if self.saved is not None:
            _verify_on_each_host(self.saved)
            return self.saved.place(self.placement, tasks)
        return self.placement.place(self.placement.build(self.blueprint), tasks)


def _verify_on_each_host(saved: SavedModel) -> None:
    """Each may have a copy of its own. The ranks that read the same one share the work."""
    world, own = Ranks.world(), (host_key(), saved.checkpoint.path)
    readers = [rank for rank, copy in enumerate(world.gather(own, "the other ranks' checkpoints")) if copy == own]
    with failing_together(world, "verifying the checkpoint"):
        saved.checkpoint.verify_contents(readers.index(world.rank), len(readers))
        if world.rank == readers[0]:
            require_same_weights(saved.blueprint, saved.checkpoint)
