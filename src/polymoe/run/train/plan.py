"""What a run checks before it loads weights. A dry run checks the same."""

from typing import NamedTuple

from polymoe.balance.methods import BalanceMethod
from polymoe.config import Config
from polymoe.data import Task
from polymoe.data.readers import is_read_from
from polymoe.errors import UserError
from polymoe.evidence.intervals import MIN_BLOCKS
from polymoe.evidence.wording import count
from polymoe.models.architecture import require_moe
from polymoe.run.evaluate.tasks import TaskEvaluator
from polymoe.run.model_spec import ModelSpec
from polymoe.run.output.trackers import require_wandb
from polymoe.run.placement import Placement
from polymoe.run.session import Session
from polymoe.run.train.batches import last_step
from polymoe.run.train.monitoring import check_watch
from polymoe.run.train.router_losses import check_correction, check_task_sets
from polymoe.run.train.task_weights import check_balance, configured_method
from polymoe.store.checkpoints import Checkpoint


class TrainingPlan(NamedTuple):
    config: Config  # with the steps that its epochs come to
    placement: Placement
    spec: ModelSpec
    tasks: list[Task]
    evaluator: TaskEvaluator
    method: BalanceMethod

    @property
    def trained(self) -> list[Task]:
        """Watched tasks come last, so these keep their ids."""
        return [task for task in self.tasks if not task.is_watched]

    def monitor_warning(self, step: int = 0, measured: int = 0) -> str | None:
        """Says if the run will measure too few steps to compare its tasks, given how many it has by `step`."""
        every, last = self.config.monitor.every, self.config.train.last_step
        if not every or len(self.trained) < 2 or step >= last:
            return None
        if (total := measured + last // every - step // every) >= MIN_BLOCKS:
            return None
        # The fewest steps give wide intervals, so it suggests some more.
        often, inspect = max((last - step) // (2 * MIN_BLOCKS), 1), "use polymoe inspect"
        fix = f"set monitor.every={often}, or {inspect}" if measured + last - step >= MIN_BLOCKS else inspect
        return (
            f"With monitor.every={every}, gradients are measured on {total} of the run's {count(last, 'step')}, and "
            f"comparing tasks takes {MIN_BLOCKS}. To compare them, {fix}."
        )

    def resuming(self, checkpoint: Checkpoint | None) -> "TrainingPlan":
        if checkpoint is None:
            return self
        return self._replace(config=_with(self.config, steps=last_step(self.trained, self.config.train, checkpoint)))

    def with_microbatch(self, tokens: int) -> "TrainingPlan":
        return self._replace(config=_with(self.config, microbatch_tokens=tokens))


def _with(config: Config, **train: int) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update=train)})


def plan_training(session: Session, run_code: bool = True) -> TrainingPlan:
    """Reads the tasks once all that is quicker has been checked.

    Without `run_code`, the Python files that the config names are only parsed, and the plan is not fit to train.
    """
    config, spec = session.config, session.spec
    with session.together("checking the config"):
        if not config.trained_tasks:
            raise UserError("tasks: none has 'train', so all are only watched. Add it to one, or use `polymoe eval`.")
        for name, task in config.tasks.items():
            if is_read_from(task.train, config.output) or is_read_from(task.eval, config.output):
                raise UserError(
                    f"output: the task {name!r} looks for its data in {config.output}, and would find the run's own "
                    "files there. Choose another folder, which may be inside that one."
                )
        require_moe(spec.architecture)
        if spec.is_packed and config.model.lora is None:
            cause = "model.quantize" if config.model.quantize else f"the quantization_config of {config.model.path}"
            raise UserError(
                f"model.lora: is missing, but {cause} means packed experts, which rule out full training. Add "
                "model.lora, or train all weights of a wide model."
            )
        check_watch(config.monitor, spec)
        check_task_sets(config)
        check_correction(config.train, spec)
        if config.wandb.project is not None and session.world.rank == 0:
            require_wandb()
        # Under epochs the steps are yet to be counted, but a mistake in the method need not wait for that.
        method = configured_method(_with(config, steps=config.train.steps or 1), run_code)
    tasks = session.read_tasks()
    with session.together("checking the tasks"):
        check_balance(config, trained := [task for task in tasks if not task.is_watched])
        if config.train.epochs is not None:
            config = _with(config, steps=last_step(trained, config.train))
            method = configured_method(config) if config.balance.method == "score" else method
        evaluator = TaskEvaluator(config, spec, tasks, run_code)
    return TrainingPlan(config, session.placement, spec, tasks, evaluator, method)
