"""The `balance` section in a run: the tasks' weights in the update, and their shares of the examples."""

import ast
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from polymoe.balance.balancer import Balancer
from polymoe.balance.methods import BalanceMethod, build_method
from polymoe.balance.sampling import AdaptiveShares, with_floor
from polymoe.config import Config
from polymoe.data import Task
from polymoe.errors import UserError, suggest
from polymoe.evidence.sums import Array
from polymoe.monitor.monitor import Monitor
from polymoe.monitor.task_gradients import TaskGradients
from polymoe.run.user_code import check_callable, load_callable

# Of an even share.
_DEFAULT_FLOOR = 0.25


def configured_method(config: Config, run_code: bool = True) -> BalanceMethod:
    """For a method of the user's own, this runs its file. Without `run_code`, it gives a stand-in for estimates."""
    settings, key = config.balance, "balance.method"
    if ":" not in settings.method:
        schedule = {"steps": config.train.last_step} if settings.method == "score" else {}
        return build_method(settings.method, "balance.options", schedule | settings.options)
    if not run_code:
        return _stand_in(check_callable(settings.method, key), settings.method.rpartition(":")[2])
    kind = load_callable(settings.method, key)
    if not (isinstance(kind, type) and issubclass(kind, BalanceMethod)):
        raise UserError(f"{key}: {settings.method} is no subclass of polymoe.BalanceMethod. Derive it from that.")
    try:
        return kind(**settings.options)
    except TypeError as error:
        raise UserError(f"balance.options: {kind.__name__} does not take {settings.options} ({error}).") from None


def _stand_in(source: ast.Module, name: str) -> BalanceMethod:
    """It uses gradients, unless the class's own text says that it does not."""
    classes = [node for node in source.body if isinstance(node, ast.ClassDef) and node.name == name]
    lines = {ast.unparse(line) for node in classes for line in node.body}
    method = BalanceMethod()
    method.uses_gradients = lines.isdisjoint(("uses_gradients = False", "uses_gradients: bool = False"))
    return method


def check_balance(config: Config, tasks: Sequence[Task]) -> None:
    """Checks all that is known before any weights load. `tasks` are those that train."""
    settings = config.balance
    if (floor := settings.sampling.floor) is not None and floor * len(tasks) > 1:
        raise UserError(f"balance.sampling.floor: found {floor}, which {len(tasks)} tasks cannot all have. Lower it.")
    stage, _, score = settings.score.partition("/")
    if stage == "eval" and not any(_can_score(config, task, score) for task in tasks):
        raise UserError(f"balance.score: no task has {settings.score}. {_HOW_TO_SCORE}")
    if stage == "eval" and not config.eval.every:
        raise UserError(f"balance.score: eval.every is 0, so {settings.score} would never be renewed. Set that.")
    for task in tasks:
        for name in config.tasks[task.name].target or ():
            if not _can_score(config, task, name):
                raise UserError(f"tasks.{task.name}.target: the task has no eval/{name}. {_HOW_TO_SCORE}")
            if not config.eval.every:
                raise UserError(f"tasks.{task.name}.target: eval.every is 0, so it would never be checked. Set that.")


_HOW_TO_SCORE = "That needs eval examples, and anything but the loss needs a `generate` section too."


def _can_score(config: Config, task: Task, name: str) -> bool:
    return len(task.eval) > 0 and (name == "loss" or config.tasks[task.name].generate is not None)


class TaskWeights:
    """Every rank holds the same state, since all are given the same metrics."""

    def __init__(self, config: Config, method: BalanceMethod, monitor: Monitor) -> None:
        self._settings, self._monitor, self._names = config.balance, monitor, list(config.trained_tasks)
        self.balancer = Balancer(monitor, method, per_expert=config.balance.per_expert, seed=config.train.seed)
        self._targets = {name: task.target for name, task in config.tasks.items() if task.target}
        self._reached: list[str] = []
        sampling, weights_T = config.balance.sampling, np.array([config.tasks[name].weight for name in self._names])
        self._sampler = AdaptiveShares(weights_T / weights_T.max(), sampling.rate, sampling.sharpness)
        self.floor = _DEFAULT_FLOOR / len(weights_T) if sampling.floor is None else sampling.floor
        self._floor = self.floor if sampling.every else 0.0

    @property
    def is_done(self) -> bool:
        """Says whether every task has reached its target."""
        return len(self._reached) == len(self._names)

    def shares(self) -> list[float] | None:
        """Returns the tasks' shares of the next step's examples, or None while only the config's weights decide."""
        if self.is_done or not (self._targets or self._settings.sampling.every):
            return None
        return with_floor(self._sampler.shares_T * self._is_in_T(), self._floor).tolist()

    def needs_gradients(self, step: int) -> bool:
        """Says whether the monitor will split this step's gradients by task, for balancing or for sampling."""
        return self.balancer.method.uses_gradients or self._adapts_on(step)

    def _adapts_on(self, step: int) -> bool:
        return bool(every := self._settings.sampling.every) and step % every == 0

    def gradients_for_sampling(self, step: int) -> AbstractContextManager[TaskGradients | None]:
        """The step and `finish` go inside this block. It gives None unless the shares are to adapt on this step."""
        if not self._adapts_on(step):
            return nullcontext()
        return self._monitor.task_gradients("experts" if self._settings.per_expert else "model")

    def passes(self, present: Sequence[int]) -> Iterable[Tensor | None]:
        """Yields the weights of the tasks' losses for each pass over the step, or None for their plain sum."""
        return [None] if self._settings.method == "sum" else self.balancer.passes([self._names[t] for t in present])

    def finish(self, metrics: Mapping[str, float], gradients: TaskGradients | None) -> dict[str, float]:
        """Adapts the shares if there are `gradients`, and returns the weights and shares that the step had."""
        found = {
            f"balance/mixture/{name}": share for name, share in zip(self._names, self.shares() or (), strict=False)
        }
        if self._settings.method != "sum":
            found |= {f"balance/weight/{name}": weight for name, weight in self.balancer.weights.items()}
        if gradients is not None:
            self._adapt(gradients, np.array([metrics[f"train/target_share/{name}"] for name in self._names]))
        return found

    def loss_weights(self) -> Array:
        """Returns what each task's loss was multiplied by in the pass that the monitor saw."""
        weights = {} if self.balancer.method.uses_gradients else self.balancer.weights
        return np.array([weights.get(name, 1.0) for name in self._names])

    def observe(self, metrics: Mapping[str, float]) -> list[str]:
        """Takes a line of the metrics, and returns a sentence for each task that leaves training or returns."""
        key, is_evaluation = self._settings.score, "eval/loss" in metrics
        scores = {name: metrics[f"{key}/{name}"] for name in self._names if f"{key}/{name}" in metrics}
        if is_evaluation and key.startswith("eval/") and not scores:
            raise UserError(f"balance.score: no task has {key}. {suggest(key, _scores_in(metrics))}")
        self.balancer.observe({name: -score if key.endswith("/loss") else score for name, score in scores.items()})
        if not is_evaluation:
            return []
        before, self._reached = self._reached, [name for name in self._targets if self._has_reached(name, metrics)]
        news = [f"{name} has reached its target, and leaves training." for name in self._reached if name not in before]
        return news + [f"{name} has slipped, and returns to training." for name in before if name not in self._reached]

    def state_dict(self) -> dict[str, Any]:
        state = {"balancer": self.balancer.state_dict(), "reached": self._reached}
        try:
            # A copy, since it is written in the background.
            state = json.loads(json.dumps(state, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"balance.method: its state_dict cannot be saved ({error}). Return lists and numbers."
            ) from None
        return {"balance": state | ({"sampling": self._sampler.state_dict()} if self._settings.sampling.every else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state["balance"]
        self.balancer.load_state_dict(state["balancer"])
        self._reached = state["reached"]
        if "sampling" in state:
            self._sampler.load_state_dict(state["sampling"])

    def _is_in_T(self) -> Array:
        return np.array([name not in self._reached for name in self._names])

    def _adapt(self, gradients: TaskGradients, target_share_T: Array) -> None:
        # From each task's part of the step's loss to its own mean loss.
        scale_T = target_share_T * self.loss_weights()
        scale_T[scale_T == 0] = np.nan
        gram_TT = gradients.debiased_gram() / scale_T / scale_T[:, None]
        self._sampler.update(gram_TT, self._is_in_T())

    def _has_reached(self, task: str, metrics: Mapping[str, float]) -> bool:
        for name in self._targets[task]:
            if f"eval/{name}/{task}" not in metrics:
                known = [key.removeprefix("eval/") for key in _scores_in(metrics) if f"{key}/{task}" in metrics]
                raise UserError(f"tasks.{task}.target: the task has no score {name!r}. {suggest(name, known)}")
        pairs = [(name, metrics[f"eval/{name}/{task}"], goal) for name, goal in self._targets[task].items()]
        return all(value <= goal if name == "loss" else value >= goal for name, value, goal in pairs)


def _scores_in(metrics: Mapping[str, float]) -> list[str]:
    return list(dict.fromkeys("/".join(key.split("/")[:2]) for key in metrics if key.startswith("eval/")))
