"""Opens a job. Every command that runs a model on a config's tasks starts here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from polymoe.config import Config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.models.language_model import LanguageModel
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together, naming_lost_ranks, on_first_rank
from polymoe.ranks.group import RankInfo, environment_store, process_group
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.checkpoint.settings import Settings, saved_settings
from polymoe.run.config_changes import require_same_config_on_all_ranks, require_same_data_on_all_ranks
from polymoe.run.device import unused_gpu_warning
from polymoe.run.forecast.resources import host_key
from polymoe.run.model_spec import ModelSpec
from polymoe.run.output.console import RunConsole, open_console
from polymoe.run.placement import Placement
from polymoe.run.precision import choose_precision
from polymoe.run.start.opening import open_model
from polymoe.store.files import naming_full_disk

T = TypeVar("T")


@dataclass(frozen=True)
class Session:
    """A job whose config has been checked. All ranks call each method together.

    The tasks and the model come on request, so that a command can make its quicker checks first.
    """

    config: Config  # with the defaults that its run has kept, and what it takes over from its start
    world: Ranks
    console: RunConsole
    placement: Placement
    spec: ModelSpec
    saved: SavedModel | None  # the checkpoint that the command was given

    def together(self, what: str) -> AbstractContextManager[None]:
        """An error in this block on one rank is raised on all."""
        return failing_together(self.world, what)

    def on_first_rank(self, what: str, function: Callable[[], T]) -> T:
        """Calls the function on rank 0 alone. Every rank gets its result, or its error."""
        return on_first_rank(self.world, what, function)

    def read_tasks(self, eval_only: bool = False) -> list[Task]:
        with self.together("tokenising the tasks"), self.console.waiting("Reading and tokenising the tasks"):
            tasks = self.spec.tasks(self.config, eval_only)
        require_same_data_on_all_ranks(tasks, self.world)
        return tasks

    def load_model(
        self, tasks: Sequence[str], resumed: SavedModel | None = None, prepare: Callable[[Any], None] = lambda _: None
    ) -> LanguageModel:
        """Returns the model on its device and its ranks, with a checkpoint's weights if there is one.

        `resumed` is what `find_resume` has checked, in a folder that all ranks share. `prepare` may change a new model
        before it is placed.
        """
        with self.console.waiting():
            if resumed is not None:
                self._verify(None, resumed.checkpoint.verify_contents)
            elif self.saved is not None:
                self._verify((host_key(), self.saved.checkpoint.path), self.saved.verify)
            if (saved := resumed or self.saved) is not None:
                return saved.place(self.placement, tasks)
            prepare(module := self._build())
            return self.placement.place(module, tasks)

    def _build(self) -> Any:
        if (start := self.spec.start) is None or start.source is None:
            return self.placement.build(self.spec)
        self._verify((host_key(), start.path), start.source.verify)
        module = self.placement.build(self.spec, blank=self.spec.settings.lora is None)
        with self.together("loading the starting point"):
            start.source.fill(module)
        return module

    def _verify(self, copy: object, verify: Callable[[int, int], None]) -> None:
        """The ranks that read the same copy of the files share the work."""
        copies = self.world.gather(copy, "the other ranks' checkpoints")
        readers = [rank for rank, other in enumerate(copies) if other == copy]
        with self.together("verifying the checkpoint"):
            verify(readers.index(self.world.rank), len(readers))


@contextmanager
def open_session(
    config: Config,
    run: Path | None = None,
    best: bool = False,
    *,
    training: bool = False,
    gradients: bool = False,
    planned_ranks: int | None = None,
    quiet: bool = False,
) -> Iterator[Session]:
    """Joins the ranks, opens the console, and makes the checks that need neither data nor weights.

    Args:
        run: the run whose last checkpoint, or with `best` whose best one, replaces the config's model.
        training: whether the job trains, and so goes on with the settings of the run in the config's output.
        gradients: whether the job needs gradients although it does not train.
        planned_ranks: how many ranks a dry run plans for.
        quiet: whether messages go only to the log.
    """
    with joined(config) as world, naming_full_disk(config.output), open_console(quiet) as console:
        if training and (settings := on_first_rank(world, "reading the settings", lambda: saved_settings(config))):
            config = settings.keep(config)
        with failing_together(world, "checking the config"):
            # Outside training, these would only give tokens to other experts than they chose, or round them.
            exact = {} if training else {"exchange_dropout": 0.0, "fp8_dispatch": False}
            parallel = config.parallel.model_copy(update=exact)
            placement = Placement.choose(config.train, parallel, world, planned_ranks)
            if warning := unused_gpu_warning(config.train.device):
                console.warn(warning)
            saved = None if run is None else SavedModel.open(run, best)
            config, spec = (config, saved.spec) if saved else open_model(config, training)
            placement.check(spec)
            of_run = None if saved is None else Settings.read(saved.folder, saved.checkpoint, config)
            if of_run is not None:  # the tasks are read as the checkpoint's run read them
                config = of_run.of_examples().keep(config)
        require_same_config_on_all_ranks(config, world)
        if len(set(steps := world.gather(saved and saved.checkpoint.step, "the other ranks' checkpoints"))) > 1:
            raise UserError(f"--checkpoint: the ranks have found the steps {steps}. Give every host the same run.")
        if len(set(world.gather(spec.start and spec.start.digest, "the other ranks' starting points"))) > 1:
            raise UserError(
                "model.path: the ranks have found different weights there. Give every host the same files, and wait "
                "for a run that still trains."
            )
        asked, trained_in = config.train.precision, of_run.precision if of_run else None
        precision = choose_precision(
            asked, placement.device, spec, world, gradients=training or gradients, trained_in=trained_in
        )
        yield Session(config, world, console, replace(placement, precision=precision), spec, saved)


@contextmanager
def joined(config: Config) -> Iterator[Ranks]:
    """Yields the ranks of the process group that exists, or else those that `torchrun` started, or else this one."""
    with ExitStack() as stack:
        if dist.is_available() and not dist.is_initialized() and (rank_info := RankInfo.from_environment()) is not None:
            device, timeout = rank_info.device(config.train.device), config.parallel.timeout
            stack.enter_context(process_group(environment_store(), rank_info, device, timedelta(seconds=timeout)))
        with naming_lost_ranks():
            yield Ranks.world()
