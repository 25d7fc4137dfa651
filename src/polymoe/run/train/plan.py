"""What a run checks before it loads weights. A dry run checks the same."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from polymoe.balance.method import BalanceMethod
from polymoe.config import Config, load_config
from polymoe.data import Task
from polymoe.models.architecture import require_moe
from polymoe.ranks.collectives import Ranks
from polymoe.run.checkpoint.base_model import require_same_architecture, require_same_origin, require_same_weights
from polymoe.run.checkpoint.resume import require_same_config
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.checkpoint.task_data import require_same_data
from polymoe.run.evaluate.predictions import Exam
from polymoe.run.model_spec import ModelSpec
from polymoe.run.output.trackers import require_wandb
from polymoe.run.placement import Placement
from polymoe.run.train.monitoring import check_watch
from polymoe.run.train.router_losses import check_correction, check_task_sets
from polymoe.run.train.task_weights import check_balance, configured_method
from polymoe.run.user_code import check_callable
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder


class Plan(NamedTuple):
    config: Config
    placement: Placement
    spec: ModelSpec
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
    spec = ModelSpec.read(config.model, config.train.seed)
    require_moe(spec.architecture)
    placement.check(spec)
    check_watch(config.monitor, spec)
    check_task_sets(config)
    check_correction(config.train, spec)
    if config.wandb.project is not None and Ranks.world().rank == 0:
        require_wandb()
    method = configured_method(config, run_code)
    scored = config if run_code else _without_metrics(config)
    with tokenising:
        tasks = spec.tasks(config)
    check_balance(config, tasks)
    return Plan(config, placement, spec, tasks, Exam(scored, spec, tasks), method)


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
            require_same_weights(plan.spec, checkpoint)
            require_same_origin(plan.spec, folder, checkpoint)
        require_same_architecture(plan.spec, folder, checkpoint)
        notes = require_same_data(plan.config, plan.spec, plan.tasks, folder, checkpoint)
    folder.require_own_files(checkpoint)
    return checkpoint, notes
