"""What a run checks before it loads weights. A dry run checks the same."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from polymoe.balance.method import BalanceMethod
from polymoe.config import Config, load_config
from polymoe.data import Task
from polymoe.models.architecture import require_moe
from polymoe.parallel.ranks import Ranks
from polymoe.run.answers import Exam
from polymoe.run.balancing import check_balance, configured_method
from polymoe.run.defaults import Settings
from polymoe.run.monitoring import check_watch
from polymoe.run.resume import require_same_config
from polymoe.run.resume_base import require_same_architecture, require_same_origin, require_same_weights
from polymoe.run.resume_data import require_same_data
from polymoe.run.routers import check_correction, check_task_sets
from polymoe.run.setup import Blueprint, Placement
from polymoe.run.trackers import require_wandb
from polymoe.run.user_code import check_callable
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder


class Plan(NamedTuple):
    config: Config
    placement: Placement
    blueprint: Blueprint
    tasks: list[Task]
    exam: Exam
    method: BalanceMethod


def saved_settings(config: Config) -> Settings | None:
    """Those of the run in the config's output, if it has a checkpoint to resume from."""
    folder = RunFolder(config.output)
    folder.check_usable()
    return None if (checkpoint := folder.checkpoints.last()) is None else Settings.read(folder, checkpoint, config)


def check_run(config: Config, ranks: int, tokenising: AbstractContextManager[object], run_code: bool = True) -> Plan:
    """Reads the tasks inside `tokenising`, once all that is quicker has been checked.

    Without `run_code`, the Python files that the config names are only parsed, and the plan is not fit to train.
    """
    placement = Placement.choose(config.train, config.parallel, ranks)
    blueprint = Blueprint.read(config.model, config.train.seed)
    require_moe(blueprint.architecture)
    placement.check(blueprint)
    check_watch(config.monitor, blueprint)
    check_task_sets(config)
    check_correction(config.train, blueprint)
    if config.wandb.project is not None and Ranks.world().rank == 0:
        require_wandb()
    method = configured_method(config, run_code)
    scored = config if run_code else _without_metrics(config)
    with tokenising:
        tasks = blueprint.tasks(config)
    check_balance(config, tasks)
    return Plan(config, placement, blueprint, tasks, Exam(scored, blueprint, tasks), method)


def _without_metrics(config: Config) -> Config:
    values = config.model_dump(mode="json")
    for name, task in values["tasks"].items():
        if task["generate"] and (metric := task["generate"].pop("metric")):
            check_callable(metric, f"tasks.{name}.generate.metric")
    return load_config(values)


def checkpoint_to_resume(plan: Plan, folder: RunFolder, read_weights: bool) -> tuple[Checkpoint | None, list[str]]:
    """Also returns notes on what goes on differently."""
    notes = []
    if (checkpoint := folder.checkpoints.last()) is not None:
        checkpoint.verify()
        require_same_config(folder, checkpoint, plan.config)
        if read_weights:
            require_same_weights(plan.blueprint, checkpoint)
            require_same_origin(plan.blueprint, folder, checkpoint)
        require_same_architecture(plan.blueprint, folder, checkpoint)
        notes = require_same_data(plan.config, plan.blueprint, plan.tasks, folder, checkpoint)
    folder.require_own_files(checkpoint)
    return checkpoint, notes
