"""What a run checks before it loads weights. A dry run checks the same."""

from typing import NamedTuple

from polymoe.balance.methods import BalanceMethod
from polymoe.config import Config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.models.architecture import require_moe
from polymoe.run.evaluate.tasks import TaskEvaluator
from polymoe.run.model_spec import ModelSpec
from polymoe.run.output.trackers import require_wandb
from polymoe.run.placement import Placement
from polymoe.run.session import Session
from polymoe.run.train.monitoring import check_watch
from polymoe.run.train.router_losses import check_correction, check_task_sets
from polymoe.run.train.task_weights import check_balance, configured_method


class TrainingPlan(NamedTuple):
    config: Config
    placement: Placement
    spec: ModelSpec
    tasks: list[Task]
    evaluator: TaskEvaluator
    method: BalanceMethod

    def with_microbatch(self, tokens: int) -> "TrainingPlan":
        settings = self.config.train.model_copy(update={"microbatch_tokens": tokens})
        return self._replace(config=self.config.model_copy(update={"train": settings}))


def plan_training(session: Session, run_code: bool = True) -> TrainingPlan:
    """Reads the tasks once all that is quicker has been checked.

    Without `run_code`, the Python files that the config names are only parsed, and the plan is not fit to train.
    """
    config, spec = session.config, session.spec
    with session.together("checking the config"):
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
        method = configured_method(config, run_code)
    tasks = session.read_tasks()
    with session.together("checking the tasks"):
        check_balance(config, tasks)
        evaluator = TaskEvaluator(config, spec, tasks, run_code)
    return TrainingPlan(config, session.placement, spec, tasks, evaluator, method)
