"""What a run checks before it loads weights. A dry run checks the same."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from polymoe.balance.method import BalanceMethod
from polymoe.config import Config
from polymoe.data import Task
from polymoe.models.architecture import require_moe
from polymoe.parallel.ranks import Ranks
from polymoe.run.answers import Exam
from polymoe.run.balancing import check_balance, configured_method
from polymoe.run.monitoring import check_watch
from polymoe.run.resume import require_same_config, require_same_data
from polymoe.run.routers import check_correction, check_task_sets
from polymoe.run.setup import Blueprint, Placement
from polymoe.run.trackers import require_wandb
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder


class Plan(NamedTuple):
    config: Config
    placement: Placement
    blueprint: Blueprint
    tasks: list[Task]
    exam: Exam
    method: BalanceMethod


def check_run(config: Config, ranks: int, tokenising: AbstractContextManager[object]) -> Plan:
    """Reads the tasks inside `tokenising`, once all that is quicker has been checked."""
    placement = Placement.choose(config.train, config.parallel, ranks)
    blueprint = Blueprint.read(config.model, config.train.seed)
    require_moe(blueprint.architecture)
    placement.check(blueprint)
    check_watch(config.monitor, blueprint)
    check_task_sets(config)
    check_correction(config.train, blueprint)
    if config.wandb.project is not None and Ranks.world().rank == 0:
        require_wandb()
    method = configured_method(config)
    with tokenising:
        tasks = blueprint.tasks(config)
    check_balance(config, tasks)
    return Plan(config, placement, blueprint, tasks, Exam(config, blueprint, tasks), method)


def checkpoint_to_resume(config: Config, tasks: Sequence[Task], folder: RunFolder) -> Checkpoint | None:
    if (checkpoint := folder.checkpoints.last()) is not None:
        checkpoint.verify()
        require_same_config(folder, config)
        require_same_data(checkpoint, tasks)
    folder.require_own_files(checkpoint)
    return checkpoint
