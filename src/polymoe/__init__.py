"""Fast multi-task training for Mixture-of-Experts models. Importing this package patches nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polymoe.balance.balancer import Balancer
    from polymoe.balance.method import BalanceMethod
    from polymoe.errors import UserError
    from polymoe.evaluation.evaluate import evaluate
    from polymoe.integrations.trainer import MonitorCallback
    from polymoe.kernels import experts
    from polymoe.models.backend import register
    from polymoe.models.formats.peft import save_lora
    from polymoe.models.loading import load
    from polymoe.models.lora import add_lora, merge_lora
    from polymoe.monitor.monitor import Monitor
    from polymoe.nn.moe import MoE, Routers
    from polymoe.parallel.parallelize import Parallel, parallelize
    from polymoe.report import write_report
    from polymoe.run.output.callbacks import Callback
    from polymoe.run.train.train import train
    from polymoe.tune.trial_callbacks import OptunaCallback, RayCallback

__version__ = "0.1.0"
__all__ = [
    "BalanceMethod",
    "Balancer",
    "Callback",
    "MoE",
    "Monitor",
    "MonitorCallback",
    "OptunaCallback",
    "Parallel",
    "RayCallback",
    "Routers",
    "UserError",
    "add_lora",
    "evaluate",
    "experts",
    "load",
    "merge_lora",
    "parallelize",
    "register",
    "save_lora",
    "train",
    "write_report",
]

# Loaded on first use, so that the command starts without torch and the kernels without transformers.
_HOMES = {
    "BalanceMethod": "balance.method",
    "Balancer": "balance.balancer",
    "Callback": "run.output.callbacks",
    "MoE": "nn.moe",
    "Monitor": "monitor.monitor",
    "MonitorCallback": "integrations.trainer",
    "OptunaCallback": "tune.trial_callbacks",
    "Parallel": "parallel.parallelize",
    "RayCallback": "tune.trial_callbacks",
    "Routers": "nn.moe",
    "UserError": "errors",
    "add_lora": "models.lora",
    "evaluate": "evaluation.evaluate",
    "experts": "kernels",
    "load": "models.loading",
    "merge_lora": "models.lora",
    "parallelize": "parallel.parallelize",
    "register": "models.backend",
    "save_lora": "models.formats.peft",
    "train": "run.train.train",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'polymoe' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"polymoe.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
