"""`polymoe.Monitor`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.monitor import refusals
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.diagnosis import Diagnosis, diagnose
from polymoe.monitor.experts import ChoiceCounts, ExpertHooks
from polymoe.monitor.findings import findings
from polymoe.monitor.history import Group, History
from polymoe.monitor.labels import Halves, Labels
from polymoe.monitor.ledger import Ledger
from polymoe.monitor.per_loss import attribute_losses
from polymoe.monitor.result import StepResult
from polymoe.monitor.tracer import Tracer

DEFAULT_BUCKETS = 16_384


class NotAttributable(UserError):
    """The step's gradients could not be split by task. Its routing was counted, and its backward pass was whole."""

    def __init__(self, message: str, result: StepResult) -> None:
        super().__init__(message)
        self.result = result


@dataclass
class _Step:
    halves: Halves
    counts: ChoiceCounts
    ledger: Ledger | None
    refusals: list[str]
    loss_examples: int = 0  # given to `record_losses`


class Monitor:
    """Each task's gradient on every expert, from the one backward pass that training takes anyway.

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
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if every and is_distributed and (ranks := torch.distributed.get_world_size()) > 1:
            raise UserError(f"Monitor: found {ranks} ranks, whose separate cosines would mislead. Use one process.")
        self.tasks, self.exact, self.buckets, self.every, self._seed = names, exact, buckets, every, seed
        self._model, self.catalog = model, Catalog(model, watch, watch_inputs)
        self.history = History(names, self.catalog.groups)
        self._step: _Step | None = None
        self._listeners: list[Tracer | ExpertHooks] = []

    @property
    def is_measuring(self) -> bool:
        """Whether this step's gradients are measured."""
        return self._current_step().ledger is not None

    @contextmanager
    def record(self, task_ids: Any, example_ids: Any = None) -> Iterator[None]:
        """Put a microbatch's forward and backward pass inside.

        `task_ids` is [batch] or [batch, sequence], with -1 for padding. A row is one example for each task in it,
        unless `example_ids` of the same shape says otherwise: there, a task's equal ids mean the same example
        throughout the step. A `record` inside another gives the ids for a part that runs on other rows.
        """
        step = self._current_step()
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
        step = self._current_step()
        attribute_losses(losses, self.tasks, step.halves.examples_T2, step.loss_examples, step.ledger)
        step.loss_examples += max((loss.numel() for loss in losses.values()), default=0)

    def finish(self, loss_scale: float = 1.0, *, example_weights: Any = 1.0) -> StepResult:
        """Ends an optimizer step. Neither argument changes `gram`.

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
        step, self._step = self._current_step(), None
        examples_T2, counts_T2E, history = step.halves.examples_T2, step.counts.read(), self.history
        history.step += 1
        history.windows.add(counts_T2E)

        refusal = _refusal(step) if examples_T2.any() else None
        halves = {} if step.ledger is None or refusal else step.ledger.grams()
        if halves and examples_T2.any():
            gram_CGG = torch.cat([halves[group] for group in history.groups]).double().numpy() / loss_scale**2
            if np.isfinite(gram_CGG).all():
                history.evidence.add(history.step, gram_CGG, examples_T2, weight_T, step.loss_examples > 0)

        grams = {group: _by_task(group, gram_CGG) for group, gram_CGG in halves.items()}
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

    def _current_step(self) -> _Step:
        if self._step is None:
            number, num_halves = self.history.step + 1, 2 * len(self.tasks)
            # New on every step, or the sketch's error would never average out.
            salt, seed = np.random.SeedSequence([self._seed, number]).generate_state(2).tolist()
            ledger, refused = None, list[str]()
            if self.every and number % self.every == 0:
                ledger = Ledger(self.catalog, num_halves, None if self.exact else self.buckets, seed, refused)
            self._step = _Step(
                Halves(len(self.tasks), salt), ChoiceCounts(self.history.routed, num_halves), ledger, refused
            )
        return self._step

    def _attach(self, stack: ExitStack, step: _Step, labels: Labels) -> None:
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        tracer = None if step.ledger is None else Tracer(self._model, step.ledger, labels)
        self._listeners = [
            *filter(None, [tracer]),
            ExpertHooks(self.catalog, step.counts, labels, tracer, step.refusals),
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


def _refusal(step: _Step) -> str | None:
    if step.refusals or (ledger := step.ledger) is None:
        return next(iter(step.refusals), None)
    if not ledger.has_backward:
        return "No gradient reached a watched module. Run both the forward and the backward pass inside `record`."
    return refusals.unexplained(weights) if (weights := ledger.audit.unexplained()) else None


def _by_task(group: Group, gram_CGG: Tensor) -> Tensor:
    gram_CTT = gram_CGG.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).sum(dim=(2, 4))
    return gram_CTT if group.kind == "experts" else gram_CTT[0]
