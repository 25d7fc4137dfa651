"""Fast multi-task training for Mixture-of-Experts models. Importing this package patches nothing."""

from typing import TYPE_CHECKING

from polymoe import lazy

if TYPE_CHECKING:
    from polymoe.balance.balancer import Balancer as Balancer
    from polymoe.balance.methods import BalanceMethod as BalanceMethod
    from polymoe.errors import UserError as UserError
    from polymoe.evaluation.evaluate import evaluate as evaluate
    from polymoe.integrations.trainer import MonitorCallback as MonitorCallback
    from polymoe.kernels import experts as experts
    from polymoe.models.formats.peft import save_lora as save_lora
    from polymoe.models.internals import register as register
    from polymoe.models.loading import load as load
    from polymoe.models.lora import add_lora as add_lora
    from polymoe.models.lora import merge_lora as merge_lora
    from polymoe.monitor.monitor import Monitor as Monitor
    from polymoe.nn.moe import MoE as MoE
    from polymoe.nn.moe import Routers as Routers
    from polymoe.parallel.parallelize import Parallel as Parallel
    from polymoe.parallel.parallelize import parallelize as parallelize
    from polymoe.report import write_report as write_report
    from polymoe.run.output.callbacks import Callback as Callback
    from polymoe.run.train.train import train as train
    from polymoe.stages import Stages as Stages
    from polymoe.tune.trial import OptunaCallback as OptunaCallback
    from polymoe.tune.trial import RayCallback as RayCallback

__version__ = "0.1.0"

# Loaded on first use, so that the command starts without torch and the kernels without transformers.
_HOMES = {
    "BalanceMethod": "balance.methods",
    "Balancer": "balance.balancer",
    "Callback": "run.output.callbacks",
    "MoE": "nn.moe",
    "Monitor": "monitor.monitor",
    "MonitorCallback": "integrations.trainer",
    "OptunaCallback": "tune.trial",
    "Parallel": "parallel.parallelize",
    "RayCallback": "tune.trial",
    "Routers": "nn.moe",
    "Stages": "stages",
    "UserError": "errors",
    "add_lora": "models.lora",
    "evaluate": "evaluation.evaluate",
    "experts": "kernels",
    "load": "models.loading",
    "merge_lora": "models.lora",
    "parallelize": "parallel.parallelize",
    "register": "models.internals",
    "save_lora": "models.formats.peft",
    "train": "run.train.train",
    "write_report": "report",
}
__all__ = list(_HOMES)
__getattr__ = lazy.importing_on_use(globals(), _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
