"""`polymoe.Monitor`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.evidence.diagnosis import Diagnosis, diagnose
from polymoe.evidence.findings import findings
from polymoe.evidence.history import History
from polymoe.monitor.capture.experts import ExpertHooks
from polymoe.monitor.capture.per_loss import attribute_losses
from polymoe.monitor.capture.tracer import Tracer
from polymoe.monitor.catalog import Catalog, Scope
from polymoe.monitor.gram.accumulator import Buckets
from polymoe.monitor.gram.across_ranks import Tally, require_same
from polymoe.monitor.labels import Labels
from polymoe.monitor.result import StepResult
from polymoe.monitor.step import Coverage, Step, by_task
from polymoe.ranks.collectives import Ranks

DEFAULT_BUCKETS = 16_384


class NotAttributable(UserError):
    """The step's gradients could not be split by task. Its routing was counted, and its backward pass was whole."""

    def __init__(self, message: str, result: StepResult) -> None:
        super().__init__(message)
        self.result = result


class Monitor:
    """Each task's gradient on every expert, from the one backward pass that training takes anyway.

    In a process group it covers all ranks' microbatches. Make it on every rank, after `parallelize`.

    Args:
        model: any module. Its experts, MoE layers, routers, shared experts and MoE inputs are watched.
        tasks: their names. A task's id is its place here.
        exact: keep whole gradients or their factors, instead of a sketch with `buckets` values for each expert.
        watch: names or patterns of more modules; "" is the whole model.
        watch_inputs: the same, for the gradient at a module's input.
        every: measure gradients on every so many steps; 0 is never. Routing is counted on all of them.
        seed: for the sketch's signs and the split into halves. No global generator is used.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[str],
        exact: bool = False,
        *,
        watch: Sequence[str] = (),
        watch_inputs: Sequence[str] = (),
        buckets: int = DEFAULT_BUCKETS,
        every: int = 1,
        seed: int = 0,
    ) -> None:
        names = [] if isinstance(tasks, str | int) else list(tasks)
        if not names or len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise UserError(f"Monitor: found tasks={tasks!r}. Give a list of different names.")
        for name, value, least in (("buckets", buckets, 1), ("every", every, 0), ("seed", seed, 0)):
            if not isinstance(value, int) or value < least:
                raise UserError(f"Monitor: found {name}={value!r}. Give an integer from {least} up.")
        self.tasks, self.exact, self.buckets, self.every, self._seed = names, exact, buckets, every, seed
        self.model, self._watched, self.catalog = model, (watch, watch_inputs), Catalog(model, watch, watch_inputs)
        self.unbalanced_buckets: int | None = None  # if set, weights that no balancer needs are sketched with these
        self.history = History(names, self.catalog.groups)
        self._own_coverage = Coverage(self.catalog)
        self._coverages: dict[tuple[Scope, bool], Coverage] = {}
        self._trains: list[bool] = []  # for each weight, when those were made
        self._has_met_ranks = False
        self._step: Step | None = None
        self._listeners: list[Tracer | ExpertHooks] = []

    @property
    def is_measuring(self) -> bool:
        """Whether this step's gradients are measured."""
        step = self.current_step()
        return step.ledger is not None and not step.is_closed

    @contextmanager
    def record(self, task_ids: Any, example_ids: Any = None) -> Iterator[None]:
        """Put a microbatch's forward and backward pass inside.

        `task_ids` is [batch] or [batch, sequence], with -1 for padding. A row is one example for each task in it,
        unless `example_ids` of the same shape says otherwise: there, a task's equal ids mean the same example
        throughout the step. A `record` inside another gives the ids for a part that runs on other rows.
        """
        step = self.current_step()
        if step.is_closed:
            yield
            return
        labels = step.halves.label(task_ids, example_ids, count=not self._listeners)
        with ExitStack() as stack:
            if self._listeners:
                stack.callback(self._relabel, self._listeners[0].labels)
                self._relabel(labels)
            else:
                self._attach(stack, step, labels)
            yield

    def record_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Instead of `record`: differentiates each task's loss on its own, before the usual backward pass.

        A loss is a scalar, or has an entry for each example, which are summed. No `.grad` is changed.
        """
        if self._listeners:
            raise UserError("record_losses: called inside `record`. Use one or the other.")
        if self.catalog.layout.sharded_units:
            raise UserError("record_losses: sharded weights cannot be differentiated on their own. Use shard=False.")
        if self.catalog.layout.split and not losses:
            raise UserError("record_losses: found no loss. With split experts, give an empty one of an empty batch.")
        if (step := self.current_step()).is_closed:
            return
        first_half = step.halves.first + step.loss_examples
        attribute_losses(losses, self.tasks, step.halves.examples_T2, first_half, step.ledger)
        step.loss_examples += max((loss.numel() for loss in losses.values()), default=0)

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
        if self._listeners:
            raise UserError("finish: called inside `record`. Call it after the step's last microbatch.")
        step, self._step = self.current_step(), None
        world, history = Ranks.world(), self.history
        tally = Tally(
            step.halves.examples_T2, step.counts.read(), weight_T, step.loss_examples > 0, bool(step.refusals)
        )
        if world.size > 1:
            tally = self._meet(world, tally, loss_scale)
        examples_T2, counts_T2E, weight_T, shares_samples, has_refusal = tally
        history.step += 1
        history.windows.add(counts_T2E)

        refusal, measured = step.measure(world, bool(examples_T2.any()) and (has_refusal or step.ledger is not None))
        halves = {group: measured[group] for group in history.groups} if measured and step.is_due else {}
        if halves and examples_T2.any():
            gram_CGG = torch.cat(list(halves.values())).double().numpy() / loss_scale**2
            if np.isfinite(gram_CGG).all():
                history.evidence.add(history.step, gram_CGG, examples_T2, weight_T, shares_samples)

        grams = {
            group: by_task(gram_CGG)[slice(None) if group.kind == "experts" else 0]
            for group, gram_CGG in halves.items()
        }
        layers = [gram for group, gram in grams.items() if group.kind == "layer"] or list(grams.values())[:1]
        result = StepResult(
            self.tasks,
            torch.from_numpy(examples_T2.any(axis=1)),
            {group.name: gram for group, gram in grams.items() if group.kind != "input"},
            {group.name: gram for group, gram in grams.items() if group.kind == "input"},
            history.by_layer(counts_T2E),
            torch.stack(layers).reshape(-1, len(self.tasks), len(self.tasks)).sum(dim=0) if layers else None,
            loss_scale,
        )
        if refusal:
            raise NotAttributable(refusal, result)
        return result

    def diagnosis(self) -> Diagnosis:
        """De-biased cosines, intervals and verdicts from all steps so far, and routing by window."""
        return diagnose(self.history)

    def findings(self) -> list[str]:
        return [finding.text for finding in findings(self.diagnosis())]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in self.history.arrays().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if missing := self.history.arrays().keys() - state.keys():
            raise UserError(f"Monitor: the state has no {min(missing)!r}. Give what `state_dict` returned.")
        self.adopt(History.from_arrays({name: tensor.cpu().numpy() for name, tensor in state.items()}, "The state"))

    def adopt(self, history: History) -> None:
        if history.tasks != self.tasks:
            raise UserError(f"Monitor: the saved state has the tasks {history.tasks}, not {self.tasks}.")
        if history.groups != self.history.groups:
            different = {group.name for group in set(history.groups) ^ set(self.history.groups)} or {"their order"}
            raise UserError(f"Monitor: the saved state watched other modules; they differ in {min(different)!r}.")
        self.history, self._step = history, None

    def _meet(self, world: Ranks, tally: Tally, loss_scale: float) -> Tally:
        settings = {key: getattr(self, key) for key in ("tasks", "exact", "buckets", "every")}
        settings |= {"seed": self._seed, "step": self.history.step, "loss_scale": float(loss_scale)}
        settings["watch"] = [(group.name, group.num_experts) for group in self.history.groups]
        if not self._has_met_ranks:  # the size of every later message depends on these
            require_same(world, settings)
            self._has_met_ranks = True
        return tally.over(world, settings)

    def coverage(self, scope: Scope | None, is_due: bool) -> Coverage:
        """What a step traces for a balancer of this scope, and for the monitor if it is due."""
        if scope is None:
            return self._own_coverage
        parallel = self.catalog.layout.parallel
        weights = self.model.parameters() if parallel is None else parallel.named_parameters().values()
        if (trains := [weight.requires_grad for weight in weights]) != self._trains:
            self._trains, self._coverages = trains, {}
        if (scope, is_due) not in self._coverages:
            catalog = Catalog(self.model, *self._watched, scope, balanced_only=not is_due)
            catalog.leaks = self.catalog.leaks
            self._coverages[scope, is_due] = Coverage(catalog)
        return self._coverages[scope, is_due]

    def start_step(self, scope: Scope | None) -> Step:
        """A balancer calls it before the first `record`. Otherwise that does."""
        if self._step is not None:
            raise UserError("Balancer: the monitor is in the middle of a step. End each step with monitor.finish().")
        is_due = bool(self.every) and (self.history.step + 1) % self.every == 0
        if Ranks.world().size > 1 and (is_due or not self._has_met_ranks):
            self.catalog.layout.check()
        size = None if self.exact else self.buckets
        buckets = Buckets(size, self.unbalanced_buckets or size)
        self._step = Step(self.coverage(scope, is_due), self.history, is_due, buckets, self._seed)
        return self._step

    def current_step(self) -> Step:
        return self._step or self.start_step(None)

    def _attach(self, stack: ExitStack, step: Step, labels: Labels) -> None:
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        tracer = None if step.ledger is None else Tracer(self.model, step.ledger, labels, step.coverage.gathered)
        if tracer is not None and (parallel := self.catalog.layout.parallel) is not None:
            stack.enter_context(parallel.without_overlap())
        self._listeners = [
            *filter(None, [tracer]),
            ExpertHooks(step.coverage.catalog, step.counts, labels, tracer, step.refusals),
        ]
        stack.callback(self._listeners.clear)
        for listener in self._listeners:
            listener.attach(stack)

    def _relabel(self, labels: Labels) -> None:
        for listener in self._listeners:
            listener.labels = labels


def finish_or_give_up(monitor: Monitor, say: Callable[[str], None], **weighting: Any) -> dict[str, float]:
    """A run is worth more than its diagnosis, so a refusal only ends the measuring of gradients."""
    try:
        return monitor.finish(**weighting).metrics()
    except NotAttributable as refusal:
        if monitor.every:
            say(f"The monitor counts only routing from here on. {refusal}")
        monitor.every = 0
        return refusal.result.metrics()
