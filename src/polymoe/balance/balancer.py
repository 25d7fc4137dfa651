"""`polymoe.Balancer` asks a method for the tasks' weights, and applies them to a step's gradient."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polymoe.balance.methods import BalanceMethod, Situation, build_method
from polymoe.errors import UserError, require_integer, suggest
from polymoe.evidence.history import Group
from polymoe.kernels.devices import to_device
from polymoe.monitor.monitor import Monitor
from polymoe.monitor.task_gradients import TaskGradients

_STATE_VERSION = 1


class Balancer:
    """Leaves Σ weight · gradient over the tasks in `.grad`, in place of their plain sum.

        for weights in balancer.passes():
            for batch in microbatches:
                with monitor.record(batch.task_ids):
                    (weights[batch.task_ids] * example_losses(batch)).sum().backward()
        optimizer.step()
        monitor.finish()

    With an exact monitor there is one pass, and with a sketch two. In a process group, use it on every rank.

    Args:
        monitor: of the whole model. It gives the tasks and their gradients, whatever its `every`.
        method: "sum", "pcgrad", "mgda", "cagrad", "upgrad", "imtl", "score", or a `BalanceMethod`.
        per_expert: balance each routed expert on its own, and leave all other weights to the plain sum.
        seed: for the method's generator.
        options: for a method given by name. See docs/reference/task-balancing.md.
    """

    def __init__(
        self,
        monitor: Monitor,
        method: str | BalanceMethod = "sum",
        *,
        per_expert: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(monitor, Monitor):
            raise UserError(f"Balancer: found a {type(monitor).__name__}. Give polymoe.Monitor(model, tasks).")
        require_integer("Balancer", "seed", seed, 0)
        if not isinstance(method, str) and (options or not isinstance(method, BalanceMethod)):
            raise UserError("Balancer: give a method's name and its options, or an instance of a BalanceMethod alone.")
        self.method = build_method(method, "Balancer", options) if isinstance(method, str) else method
        if per_expert and not self.method.uses_gradients:
            raise UserError("Balancer: per_expert needs a method that uses gradients, such as 'pcgrad'.")
        self._monitor, self._per_expert, self._seed = monitor, per_expert, seed
        if self.method.uses_gradients:
            self._task_gradients().check()
        if per_expert and not monitor.exact:
            raise UserError("Balancer: per_expert needs each task's gradient itself. Make the monitor with exact=True.")
        self._step, self._scores_T = 0, _full(len(monitor.tasks), math.nan)
        self._generator = torch.Generator()
        self.weights: dict[str, float] = {}  # of the tasks in the last step; per expert, their means

    def observe(self, scores: Mapping[str, float]) -> None:
        """Higher is better, so give minus a loss. A task keeps its score until it gets another that is finite."""
        for name, score in scores.items():
            number = self._number_of(name, "observe")
            if math.isfinite(score := torch.as_tensor(score, dtype=torch.float64).item()):
                self._scores_T[number] = score

    def passes(self, present: Collection[str] | None = None) -> Iterator[Tensor]:
        """Yields the weights [T] to multiply the tasks' losses by. Run all the step's microbatches for each.

        Args:
            present: the tasks in this step, on any rank, if not all. Methods that use gradients see that themselves.
        """
        monitor, device = self._monitor, next(self._monitor.model.parameters()).device
        self._generator.manual_seed(int(np.random.SeedSequence([self._seed, self._step]).generate_state(1)[0]))
        if not self.method.uses_gradients:
            names = monitor.tasks if present is None else present
            numbers = sorted({self._number_of(name, "passes") for name in names})
            weights_T = self._weigh(numbers, None)
            self.weights = {monitor.tasks[number]: weights_T[number].item() for number in numbers}
            yield to_device(weights_T.float(), device)
        else:
            ones_T = torch.ones(len(monitor.tasks), device=device)
            with self._task_gradients() as gradients:
                if monitor.exact:
                    yield ones_T
                    gradients.reweigh(self._decide(gradients))
                else:
                    with gradients.trial_pass():
                        yield ones_T
                        decided = self._decide(gradients)
                    yield next((to_device(weights_1T[0].float(), device) for weights_1T in decided.values()), ones_T)
        self._step += 1

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self._monitor.tasks, self._scores_T.tolist(), strict=True)
        scores = {name: score for name, score in pairs if math.isfinite(score)}
        return {"version": _STATE_VERSION, "step": self._step, "scores": scores, "method": self.method.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise UserError(f"Balancer: the state has version {state.get('version')}. Give what `state_dict` returned.")
        self._step, self._scores_T = state["step"], _full(len(self._scores_T), math.nan)
        self.observe(state["scores"])
        self.method.load_state_dict(state["method"])

    def _task_gradients(self) -> TaskGradients:
        return self._monitor.task_gradients("experts" if self._per_expert else "model", keep=self._monitor.exact)

    def _decide(self, gradients: TaskGradients) -> dict[Group, Tensor]:
        """Returns weights [C, T] for each group. A task without gradient on a cell keeps the weight 1 there."""
        decided, names = {}, self._monitor.tasks
        total_T, count_T = _full(len(names), 0.0), _full(len(names), 0.0)
        # Such a step is about to be skipped, by the trainer or by a loss scaler.
        is_finite = all(gram_CTT.isfinite().all() for gram_CTT in gradients.grams.values())
        for group, gram_CTT in gradients.grams.items() if is_finite else ():
            rows = []
            for cell, gram_TT in enumerate(gram_CTT):
                (number_P,) = (gram_TT.diagonal() > 0).nonzero(as_tuple=True)
                expert = (group.name, cell) if self._per_expert else None
                rows.append(self._weigh(number_P.tolist(), gram_TT[number_P][:, number_P], expert))
                total_T[number_P] += rows[-1][number_P]
                count_T[number_P] += 1
            decided[group] = torch.stack(rows)
        means = zip(names, (total_T / count_T).tolist(), count_T.tolist(), strict=True)
        self.weights = {name: mean for name, mean, count in means if count}
        return decided

    def _weigh(self, numbers: list[int], gram_PP: Tensor | None, expert: tuple[str, int] | None = None) -> Tensor:
        weights_T, names = _full(len(self._scores_T), 1.0), [self._monitor.tasks[number] for number in numbers]
        if numbers:
            situation = Situation(names, gram_PP, self._scores_T[numbers], self._step + 1, self._generator, expert)
            found = self.method.weights(situation)
            weights_P = None if found is None else torch.as_tensor(found).detach().to(weights_T)
            if weights_P is None or weights_P.shape != (len(names),) or not weights_P.isfinite().all():
                kind = type(self.method).__name__
                raise UserError(f"{kind}.weights: returned {found!r}. Return a finite number for each of {names}.")
            weights_T[numbers] = weights_P
        return weights_T

    def _number_of(self, name: str, place: str) -> int:
        if name not in self._monitor.tasks:
            raise UserError(f"{place}: {name!r} is not one of the tasks. {suggest(str(name), self._monitor.tasks)}")
        return self._monitor.tasks.index(name)


def _full(size: int, value: float) -> Tensor:
    return torch.full([size], value, dtype=torch.float64, device="cpu")
