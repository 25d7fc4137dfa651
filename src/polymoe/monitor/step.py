"""Holds one step from its first microbatch until `finish`, and decides whether its gradients can be trusted."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.errors import UserError, suggest
from polymoe.evidence.history import Group, History
from polymoe.evidence.sums import Array
from polymoe.monitor import refusals
from polymoe.monitor.capture.experts import ChoiceCounts, ExpertHooks
from polymoe.monitor.capture.fsdp import GatheredWeights
from polymoe.monitor.capture.tracer import Tracer
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.gram.accumulator import Accumulator, Buckets
from polymoe.monitor.gram.across_ranks import StepCounts
from polymoe.monitor.labels import ExampleSplit, MicrobatchLabels, Packing, PrefixRule
from polymoe.monitor.prefix import Text
from polymoe.ranks.collectives import Ranks


class TracePlan:
    """Holds a catalog of the weights to trace, and what follows from it. Steps on the same weights share one."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.gathered, self.refusals = catalog, GatheredWeights(catalog), standing_refusals(catalog)


class MonitorStep:
    """One optimizer step. It traces gradients if the monitor `is_due`, or if the plan has a balancer's groups.

    `is_leaky` says whether packed documents reach each other in a language model. All ranks call it together.
    """

    def __init__(
        self,
        plan: TracePlan,
        history: History,
        is_due: bool,
        buckets: Buckets,
        seed: int,
        is_leaky: Callable[[nn.Module], bool],
        prefix: PrefixRule | None,
    ) -> None:
        self.catalog, self._gathered, self.is_due = plan.catalog, plan.gathered, is_due
        self._tasks, self._is_leaky = history.tasks, is_leaky
        num_tasks, is_traced = len(history.tasks), is_due or bool(plan.catalog.balanced)
        salt, sketch_seed = step_seeds(seed, history.step + 1)
        # A balancer needs only the whole gradient, so a step that is not due keeps no more than without a prefix.
        parts_prefix = is_due and history.prefix is not None
        self.split = ExampleSplit(num_tasks, salt, plan.catalog.layout.data.rank, prefix, parts_prefix)
        self._choices = ChoiceCounts(history.routed, 2 * num_tasks)
        self._refusals = list(plan.refusals if is_traced else ())
        self.accumulator: Accumulator | None = None
        if is_traced and not self._refusals:
            num_halves = 2 * num_tasks * (1 + parts_prefix)
            self.accumulator = Accumulator(plan.catalog, num_halves, buckets, sketch_seed, self._refusals)
        self.has_begun = False
        self._labels: list[MicrobatchLabels] = []  # of each open `record`, the innermost last
        self._loss_examples = 0  # given to `record_losses`
        self._measurement: tuple[str | None, dict[Group, Tensor]] | None = None

    @property
    def is_recording(self) -> bool:
        return bool(self._labels)

    @property
    def is_measured(self) -> bool:
        """Once it is, further passes are ignored, since they repeat the same examples."""
        return self._measurement is not None

    @contextmanager
    def record(
        self, task_ids: Any, example_ids: Any, packing: Packing | None = None, text: Text | None = None
    ) -> Iterator[None]:
        self.has_begun, is_outermost = True, not self._labels
        with ExitStack() as stack:
            if not self.is_measured:
                labels = self.split.label(task_ids, example_ids, is_outermost, packing, text)
                if self.accumulator is not None and labels.shares_across_halves:
                    raise RuntimeError("a measured step got a token that two halves share")
                self._labels.append(labels)
                stack.callback(self._labels.pop)
                if is_outermost:
                    self._attach_hooks(stack)
            yield

    def record_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Takes a backward pass for each half of each loss. Examples alternate between the halves."""
        self.has_begun = True
        if self.is_measured:
            return
        for name, loss in losses.items():
            if name not in self._tasks:
                raise UserError(f"record_losses: {name!r} is not one of the tasks. {suggest(str(name), self._tasks)}")
            if not isinstance(loss, Tensor) or loss.ndim > 1 or not loss.requires_grad:
                raise UserError(f"record_losses: give {name!r} as a scalar or [batch] tensor that requires a gradient.")
        first_half, parts = self.split.first_half + self._loss_examples, dict[int, Tensor]()
        for name, loss in losses.items():
            task = self._tasks.index(name)
            for half in range(2):
                part = loss.reshape(-1)[(half + first_half) % 2 :: 2]
                self.split.examples_T2[task, half] += len(part)
                if len(part):
                    parts[2 * task + half] = part.sum()
        if self.accumulator is not None:
            if self.catalog.layout.split:
                # Experts get all ranks' gradients at once, so each rank runs its whole graph for every half.
                nothing = 0 * torch.stack([loss.sum() for loss in losses.values()]).sum()
                parts = {half: nothing + parts.get(half, 0) for half in range(self.accumulator.num_halves)}
            for half, part in parts.items():
                self.accumulator.add_loss(half, part)
        self._loss_examples += max((loss.numel() for loss in losses.values()), default=0)

    def counts(self, weight_T: Array) -> StepCounts:
        """Gives this rank's counts."""
        shares_samples, has_refusal = self._loss_examples > 0, bool(self._refusals)
        split, choices = self.split, self._choices.read()
        return StepCounts(split.examples_T2, *choices, split.prefix_tokens_T, weight_T, shares_samples, has_refusal)

    def measure(self, world: Ranks, may_refuse: bool, keep: bool = False) -> tuple[str | None, dict[Group, Tensor]]:
        """Returns a refusal, or else each group's [C, S, G, S, G]. With `keep`, the gradients are not freed.

        S has the own tokens and then, if it was set apart, the prefix. The first call is collective, and later ones
        repeat its result.
        """
        if self._measurement is None:
            refusal = self._refusal(world) if may_refuse else None
            grams = {} if self.accumulator is None or refusal else self.accumulator.grams(world, keep)
            shape = -1, self.split.examples_T2.size
            grams = {group: gram.unflatten(2, shape).unflatten(1, shape) for group, gram in grams.items()}
            self._measurement, self.has_begun = (refusal, grams), True
        return self._measurement

    def _attach_hooks(self, stack: ExitStack) -> None:
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        tracer = None
        if self.accumulator is not None:
            if (parallel := self.catalog.layout.parallel) is not None:
                stack.enter_context(parallel.without_overlap())
            tracer = Tracer(self.accumulator, self._labels, self._gathered)
            tracer.attach(stack)
        ExpertHooks(self.catalog, self._choices, self._labels, tracer, self._refusals).attach(stack)

    def _refusal(self, world: Ranks) -> str | None:
        """Says why the gradients cannot be trusted, if any rank has a reason. All ranks get the same answer."""
        accumulator, catalog = self.accumulator, self.catalog
        state = (False, set[str]()) if accumulator is None else (accumulator.has_backward, accumulator.packed)
        by_rank = world.gather((self._refusals[:1], *state), "the monitor's refusals")
        firsts, have_backward, packed = zip(*by_rank, strict=True)
        first = next((refusal for part in firsts for refusal in part), None)
        if accumulator is None:
            return first
        all_packed = set().union(*packed)
        for body, name in catalog.names.items():
            if name in all_packed and self._is_leaky(body):
                return refusals.leak(name)
        if first is not None:
            return first
        if not any(have_backward):
            return "No gradient reached a watched module. Run both the forward and the backward pass inside `record`."
        if world.size > 1 and catalog.traced_weights:
            traced = [slot for weight, slot in catalog.slots.items() if weight in catalog.traced_weights]
            accumulator.audit.sum_over(world, traced)
        return refusals.unexplained(weights) if (weights := accumulator.audit.unexplained()) else None


def step_seeds(seed: int, step: int) -> list[int]:
    """Returns the halves' salt and the sketch's seed. They are new on every step, or errors would never average out."""
    return np.random.SeedSequence([seed, step]).generate_state(2).tolist()


def standing_refusals(catalog: Catalog) -> list[str]:
    """These hold before any step. Split experts get other ranks' tokens, whose tasks only the kernel knows."""
    return [
        refusals.off_the_kernel(name)
        for module, name in catalog.names.items()
        if module in catalog.layout.split
        and (module not in catalog.kernel_slots or not catalog.traced_weights.isdisjoint(module.parameters()))
    ]


def with_prefix(gram_CSGSG: Tensor) -> Tensor:
    """Returns [C, G, G] for the whole gradient."""
    return gram_CSGSG.sum(dim=(1, 3))


def by_task(gram_CGG: Tensor) -> Tensor:
    """Adds up each task's two halves, which gives [C, T, T]."""
    return gram_CGG.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).sum(dim=(2, 4))
