"""`polymoe.Monitor` records the microbatches of each step, and keeps the history of what the steps showed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.errors import UserError, require_integer
from polymoe.evidence.diagnosis import Diagnosis, diagnose
from polymoe.evidence.findings import findings
from polymoe.evidence.history import History
from polymoe.monitor.catalog import Catalog, Scope
from polymoe.monitor.gram.accumulator import Buckets
from polymoe.monitor.gram.across_ranks import StepCounts, require_same
from polymoe.monitor.labels import Packing, PrefixRule
from polymoe.monitor.prefix import CommonPrefix, Text
from polymoe.monitor.refusals import leaks_when_packed
from polymoe.monitor.result import StepResult
from polymoe.monitor.step import MonitorStep, TracePlan, by_task, step_seeds, with_prefix
from polymoe.monitor.task_gradients import TaskGradients
from polymoe.ranks.collectives import Ranks


class NotAttributable(UserError):
    """The step's gradients could not be split by task. Its routing was counted, and its backward pass was whole."""

    def __init__(self, message: str, result: StepResult) -> None:
        super().__init__(message)
        self.result = result


class Monitor:
    """Finds each task's gradient on every expert, in the one backward pass that training takes anyway.

    In a process group it covers all ranks' microbatches. Make it on every rank, after `parallelize`.

    Args:
        model: any module. Its experts, MoE layers, routers, shared experts and MoE inputs are watched.
        tasks: their names. A task's id is its place here.
        exact: keep whole gradients or their factors, instead of a sketch with `buckets` values for each expert.
        watch: names or patterns of more modules; "" is the whole model.
        watch_inputs: the same, for the gradient at a module's input.
        every: measure gradients on every so many steps; 0 is never. Routing is counted on all of them.
        seed: for the sketch's signs and the split into halves. No global generator is used.
        prefix: how many leading tokens of each example are common to the tasks, as one number or one for each task.
            The diagnosis and the routing leave them out, and `gram` does not.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[str],
        exact: bool = False,
        *,
        watch: Sequence[str] = (),
        watch_inputs: Sequence[str] = (),
        buckets: int = 16_384,
        every: int = 1,
        seed: int = 0,
        prefix: int | Sequence[int] | CommonPrefix | None = None,
    ) -> None:
        names = check_task_names(tasks, "Monitor")
        for name, value, least in (("buckets", buckets, 1), ("every", every, 0), ("seed", seed, 0)):
            require_integer("Monitor", name, value, least)
        self.tasks, self.exact, self.buckets, self.every, self._seed = names, exact, buckets, every, seed
        self.model, self._watched, self.catalog = model, (watch, watch_inputs), Catalog(model, watch, watch_inputs)
        self._prefix = _prefix_rule(prefix, len(names))
        self.history = History(names, self.catalog.groups, has_prefix=self._prefix is not None)
        self._other_buckets: int | None = None
        self._leaks: dict[nn.Module, bool] = {}
        self._plan = TracePlan(self.catalog)
        self._balancing_plans: dict[tuple[Scope, bool], TracePlan] = {}
        self._trained = self.catalog.layout.trained()  # when those were made
        self._has_compared_ranks = False
        self._step: MonitorStep | None = None

    @property
    def is_measuring(self) -> bool:
        """Says whether this step's gradients are measured."""
        step = self._current_step()
        return step.accumulator is not None and not step.is_measured

    @contextmanager
    def record(self, task_ids: Any, example_ids: Any = None) -> Iterator[None]:
        """Put a microbatch's forward and backward pass inside.

        `task_ids` is [batch] or [batch, sequence], with -1 for padding. A row is one example for each task in it,
        unless `example_ids` of the same shape says otherwise: there, a task's equal ids mean the same example
        throughout the step. A `record` inside another gives the ids for a part that runs on other rows.
        """
        with self._current_step().record(task_ids, example_ids):
            yield

    def record_text(
        self, task_ids: Any, example_ids: Any, text: Text | None, packing: Packing | None = None
    ) -> AbstractContextManager[None]:
        """This is `record` with the text in which a `CommonPrefix` is found, and a run's packing. It is internal."""
        return self._current_step().record(task_ids, example_ids, packing, text)

    def is_due(self, ahead: int = 0) -> bool:
        """Says whether the step that `finish` will end next, or a later one, is measured. It is internal."""
        return bool(self.every) and (self.history.step + 1 + ahead) % self.every == 0

    def salt_of_halves(self, ahead: int = 0) -> int:
        """Returns what decides the halves of that step's examples, so that packing can go by them. It is internal."""
        return step_seeds(self._seed, self.history.step + 1 + ahead)[0]

    def record_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Replaces `record`. It differentiates each task's loss separately, before the usual backward pass.

        A loss is a scalar, or has an entry for each example, which are summed. No `.grad` is changed.
        """
        if self._is_recording():
            raise UserError("record_losses: called inside `record`. Use one or the other.")
        if self.history.prefix is not None:
            raise UserError("record_losses: it cannot tell at which tokens a gradient arises. Leave out `prefix`.")
        if self.catalog.layout.sharded_modules:
            raise UserError("record_losses: sharded weights cannot be differentiated on their own. Use shard=False.")
        if self.catalog.layout.split and not losses:
            raise UserError("record_losses: found no loss. With split experts, give an empty one of an empty batch.")
        self._current_step().record_losses(losses)

    def task_gradients(self, scope: Scope, keep: bool = False) -> TaskGradients:
        """This is balancing's only way into the monitor, and not meant for users. See `TaskGradients`."""
        catalog = self._plan_for(scope, is_due=False).catalog
        return TaskGradients(catalog, partial(self._start_step, scope), keep)

    def finish(self, loss_scale: float = 1.0, *, example_weights: Any = 1.0) -> StepResult:
        """Ends an optimizer step, on all ranks together, which get the same result. Neither argument changes `gram`.

        Args:
            loss_scale: a loss scaler's factor, which is taken out of the norms and the evidence.
            example_weights: what an example's loss was multiplied by, as one number or one for each task. The
                evidence needs it if it changes from step to step, as it does when each task's loss is a mean.
        """
        weight_T = torch.as_tensor(example_weights).detach().cpu().double().numpy()
        if weight_T.shape not in ((), (len(self.tasks),)):
            raise UserError(f"finish: found {weight_T.size} example_weights. Give one, or {len(self.tasks)}.")
        if self._is_recording():
            raise UserError("finish: called inside `record`. Call it after the step's last microbatch.")
        step, self._step = self._current_step(), None
        world, history, counts = Ranks.world(), self.history, step.counts(weight_T)
        if world.size > 1:
            counts = self._sum_counts(world, counts, loss_scale)
        examples_T2, counts_T2E, prefix_counts_E, prefix_tokens_T, _, _, has_refusal = counts
        history.add_step(counts_T2E)
        if history.prefix is not None:
            history.prefix.add_step(prefix_counts_E, prefix_tokens_T, examples_T2.sum(axis=1))

        refusal, measured = step.measure(
            world, bool(examples_T2.any()) and (has_refusal or step.accumulator is not None)
        )
        halves = {group: measured[group] for group in history.groups} if measured and step.is_due else {}
        overall_1SGSG = torch.cat([halves[g] for g in history.overall]).sum(dim=0, keepdim=True) if halves else None
        if overall_1SGSG is not None and examples_T2.any():
            self._add_evidence(torch.cat(list(halves.values())), overall_1SGSG[0], counts, loss_scale)

        grams = {
            group: by_task(with_prefix(gram_CSGSG))[slice(None) if group.kind == "experts" else 0]
            for group, gram_CSGSG in halves.items()
        }
        result = StepResult(
            self.tasks,
            torch.from_numpy(examples_T2.any(axis=1)),
            {group.name: gram for group, gram in grams.items() if group.kind != "input"},
            {group.name: gram for group, gram in grams.items() if group.kind == "input"},
            history.by_layer(counts_T2E, prefix_counts_E),
            None if overall_1SGSG is None else by_task(with_prefix(overall_1SGSG))[0],
            None if overall_1SGSG is None else by_task(overall_1SGSG[:, 0, :, 0])[0],
            loss_scale,
        )
        if refusal:
            raise NotAttributable(refusal, result)
        return result

    def diagnosis(self) -> Diagnosis:
        """Returns de-biased cosines, intervals and verdicts from all steps so far, and routing by window."""
        return diagnose(self.history)

    def findings(self) -> list[str]:
        return [finding.text for finding in findings(self.diagnosis())]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in self.history.arrays().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if missing := {key for key in self.history.arrays() if not key.startswith("prefix.")} - state.keys():
            raise UserError(f"Monitor: the state has no {min(missing)!r}. Give what `state_dict` returned.")
        history = History.from_arrays({name: tensor.cpu().numpy() for name, tensor in state.items()}, "The state")
        if history.prefix is not None and self._prefix is None:
            raise UserError("Monitor: the saved state leaves out a prefix. Give this monitor the same `prefix`.")
        self.adopt(history)

    def adopt(self, history: History) -> None:
        """Goes on from a history of the same tasks and groups, and drops any step that has begun.

        If that history has set no prefix apart, neither will later steps: the two kinds of evidence must not mix.
        """
        if history.tasks != self.tasks:
            raise UserError(f"Monitor: the saved state has the tasks {history.tasks}, not {self.tasks}.")
        if history.groups != self.history.groups:
            different = {group.name for group in set(history.groups) ^ set(self.history.groups)} or {"their order"}
            raise UserError(f"Monitor: the saved state watched other modules; they differ in {min(different)!r}.")
        history.includes_prefix |= history.prefix is None and self._prefix is not None
        self.history, self._step = history, None

    def _add_evidence(self, gram_CSGSG: Tensor, overall_SGSG: Tensor, counts: StepCounts, loss_scale: float) -> None:
        history, examples_T2, weight_T = self.history, counts.examples_T2, counts.weight_T
        own_CGG, overall = (gram.double().numpy() / loss_scale**2 for gram in (gram_CSGSG[:, 0, :, 0], overall_SGSG))
        if np.isfinite(own_CGG).all() and np.isfinite(overall).all():
            history.evidence.add(history.step, own_CGG, examples_T2, weight_T, counts.shares_samples)
            if history.prefix is not None:
                history.prefix.add_gradients(history.step, overall, examples_T2, weight_T)

    def _sum_counts(self, world: Ranks, counts: StepCounts, loss_scale: float) -> StepCounts:
        settings = {key: getattr(self, key) for key in ("tasks", "exact", "buckets", "every")}
        settings |= {"seed": self._seed, "step": self.history.step, "loss_scale": float(loss_scale)}
        settings["prefix"] = self._prefix.tolist() if isinstance(self._prefix, np.ndarray) else bool(self._prefix)
        settings["watch"] = [(group.name, group.num_experts) for group in self.history.groups]
        if not self._has_compared_ranks:  # the size of every later message depends on the settings
            require_same(world, settings)
            self._has_compared_ranks = True
        return counts.sum_over(world, settings, self.catalog.layout.tensor.size)

    def _plan_for(self, scope: Scope | None, is_due: bool) -> TracePlan:
        """Says what a step traces for a balancer of this scope, and for the monitor if it is due."""
        if scope is not None or is_due:
            self._follow_model()
        if scope is None:
            return self._plan
        if (scope, is_due) not in self._balancing_plans:
            catalog = Catalog(self.model, *self._watched, scope, balanced_only=not is_due)
            self._balancing_plans[scope, is_due] = TracePlan(catalog)
        return self._balancing_plans[scope, is_due]

    def _follow_model(self) -> None:
        """A group covers the weights that train, and those change, as at each stage of `Stages`."""
        if (trained := self.catalog.layout.trained()) != self._trained:
            self._trained, self._balancing_plans = trained, {}
            if (catalog := Catalog(self.model, *self._watched)).groups == self.catalog.groups:
                self.catalog, self._plan = catalog, TracePlan(catalog)

    def _start_step(self, scope: Scope | None) -> MonitorStep:
        """Several readers of one scope share a step, if all come before its first microbatch."""
        if self._step is not None:
            if not self._step.has_begun and self._step.catalog.scope == scope:
                return self._step
            raise UserError("Balancer: the monitor is in the middle of a step. End each step with monitor.finish().")
        is_due = self.is_due()
        if Ranks.world().size > 1 and (is_due or not self._has_compared_ranks):
            self.catalog.layout.check()
        size = None if self.exact else self.buckets
        plan, buckets = self._plan_for(scope, is_due), Buckets(size, self._other_buckets or size)
        prefix = None if self.history.prefix is None else self._prefix
        self._step = MonitorStep(plan, self.history, is_due, buckets, self._seed, self._is_leaky, prefix)
        return self._step

    def _current_step(self) -> MonitorStep:
        return self._step or self._start_step(None)

    def _is_recording(self) -> bool:
        return self._step is not None and self._step.is_recording

    def _is_leaky(self, body: nn.Module) -> bool:
        if body not in self._leaks:
            layout = self.catalog.layout
            found = layout.probe(partial(leaks_when_packed, body))  # at a tensor rank's own tokens
            self._leaks[body] = any(layout.tensor.gather(found, "the probe of packed documents"))
        return self._leaks[body]


def check_task_names(tasks: Any, place: str) -> list[str]:
    names = [] if isinstance(tasks, str | int) else list(tasks)
    if not names or len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{place}: found tasks={tasks!r}. Give a list of different names.")
    return names


def _prefix_rule(prefix: Any, num_tasks: int) -> PrefixRule | None:
    if prefix is None or isinstance(prefix, CommonPrefix):
        return prefix
    length_T = np.asarray(prefix)
    if length_T.dtype.kind not in "iu" or length_T.shape not in ((), (num_tasks,)) or (length_T < 0).any():
        raise UserError(
            f"Monitor: found prefix={prefix!r:.200}. Give a number of tokens, or a list with one for each task."
        )
    return np.broadcast_to(length_T.astype(np.int64), num_tasks) if length_T.any() else None


class RunMonitor(Monitor):
    """`polymoe train` and `polymoe inspect` use this monitor, since they know more than `Monitor` asks of a user.

    Args:
        other_buckets: if given, the weights that no balancer needs are sketched with this many buckets.
        leaks: whether packed documents reach each other, for the language models where that is known.
    """

    def __init__(self, *args: Any, other_buckets: int | None, leaks: Mapping[nn.Module, bool], **options: Any) -> None:
        super().__init__(*args, **options)
        self._other_buckets, self._leaks = other_buckets, dict(leaks)


def finish_or_give_up(monitor: Monitor, say: Callable[[str], None], **weighting: Any) -> dict[str, float]:
    """A run is worth more than its diagnosis, so a refusal only ends the measuring of gradients."""
    try:
        return monitor.finish(**weighting).metrics()
    except NotAttributable as refusal:
        if monitor.every:
            say(f"The monitor counts only routing from here on. {refusal}")
        monitor.every = 0
        return refusal.result.metrics()
