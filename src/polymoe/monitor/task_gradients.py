"""`TaskGradients` is balancing's only way into the monitor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from polymoe.errors import UserError
from polymoe.evidence.history import Group
from polymoe.evidence.sums import Array, debiased_gram
from polymoe.kernels.devices import keeping_random_state, to_device
from polymoe.monitor.catalog import Catalog, Unit
from polymoe.monitor.gram.batched_exact import BatchedExactSums
from polymoe.monitor.gram.exact import ExactSums
from polymoe.monitor.step import MonitorStep, by_task, with_prefix
from polymoe.parallel.gradients import add_to_gradient
from polymoe.ranks.collectives import Ranks


class TaskGradients:
    """Gives one step's gradients by task, on all weights that train (scope "model") or on each expert ("experts").

        with monitor.task_gradients("model", keep=True) as gradients:
            ...  # the step's passes, inside `monitor.record`
            gradients.reweigh({group: decide(gram_CTT) for group, gram_CTT in gradients.grams.items()})

    All ranks read it together. `reweigh` needs an exact monitor and `keep`, with which the gradients outlast their
    Gram matrices until the block ends. Blocks of one scope may be nested, and then read the same measurement.
    """

    def __init__(self, catalog: Catalog, start_step: Callable[[], MonitorStep], keep: bool) -> None:
        self._catalog, self._start_step, self._keep = catalog, start_step, keep

    def check(self) -> None:
        """Raises `UserError` if no step could give these gradients. It needs no step."""
        catalog = self._catalog
        if not catalog.balanced:
            raise UserError(f"Balancer: no weight of the {catalog.scope} trains, so there is nothing to balance.")
        is_sum_known = catalog.layout.parallel is not None or isinstance(catalog.model, DistributedDataParallel)
        if self._keep and Ranks.world().size > 1 and not is_sum_known:
            raise UserError(
                "Balancer: it is unknown how the ranks sum their gradients. Call polymoe.parallelize first, or give "
                "the monitor the DistributedDataParallel wrapper itself."
            )

    def __enter__(self) -> Self:
        self.check()
        self._step = self._start_step()
        return self

    def __exit__(self, *_: object) -> None:
        # Until they are measured, `Monitor.finish` needs the gradients.
        if self._step.is_measured and self._step.accumulator is not None:
            self._step.accumulator.sums.clear()

    @cached_property
    def grams(self) -> dict[Group, Tensor]:
        """Each group has [C, T, T], in float64 on the CPU. A step without examples has no groups."""
        return {group: by_task(gram_CGG) for group, gram_CGG in self._between_halves[0].items()}

    def debiased_gram(self) -> Array:
        """Gives [T, T] for the whole scope, without the noise on its diagonal. An unknown entry is NaN."""
        grams, examples_T2 = self._between_halves
        gram_GG = sum(gram_CGG.sum(dim=0).numpy() for gram_CGG in grams.values())
        return debiased_gram(np.asarray(gram_GG), examples_T2)

    @cached_property
    def _between_halves(self) -> tuple[dict[Group, Tensor], Array]:
        step, world, data = self._step, Ranks.world(), self._catalog.layout.data
        examples_T2 = data.sum(torch.from_numpy(step.split.examples_T2.copy()), "the balancer's counts").numpy()
        has_examples = bool(examples_T2.any())
        refusal, grams = step.measure(world, may_refuse=has_examples, keep=self._keep)
        if refusal:
            raise UserError(f"Balancing needs each task's gradient, which this step does not give. {refusal}")
        whole = {group: with_prefix(grams[group].double()) for group in step.catalog.balanced if has_examples}
        return whole, examples_T2

    @contextmanager
    def trial_pass(self) -> Iterator[None]:
        """A pass inside only measures: afterwards each `.grad` and the random state are as they were before."""
        weights = self._catalog.layout.weights()
        device = weights[0].device
        # These are copies, since a gradient may be a view of DDP's bucket, which the pass overwrites.
        gradients = [None if weight.grad is None else weight.grad.clone() for weight in weights]
        for weight in weights:
            weight.grad = None
        try:
            with keeping_random_state(device):
                yield
        finally:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient

    @torch.no_grad()
    def reweigh(self, weights: Mapping[Group, Tensor]) -> None:
        """Adds Σ (w − 1) · g to each `.grad`, from weights [C, T]. What belongs to no task thus stays as it is."""
        accumulator, layout = self._step.accumulator, self._catalog.layout
        assert accumulator is not None
        changes = {
            unit: change_CT
            for group, weights_CT in weights.items()
            for unit, change_CT in self._by_unit(group, weights_CT - 1).items()
        }
        is_averaged = any(isinstance(module, DistributedDataParallel) for module in self._catalog.names)
        for unit, change_CT in changes.items():
            if not change_CT.any():
                continue
            # Each piece of the sum is on one rank by now, so the ranks' parts add up like their gradients.
            holders, change_CG = layout.holders(unit.local is not None), change_CT.repeat_interleave(2, dim=1).float()
            change_CG = change_CG.repeat(1, 1 + self._step.split.parts_prefix)
            sums, change_CG = accumulator.sums[unit], to_device(change_CG, unit.slots[0].weight.device)
            assert isinstance(sums, ExactSums | BatchedExactSums)
            for slot in unit.slots:
                with torch.autocast(slot.weight.device.type, enabled=False):
                    part = sums.weighted_sum(slot, change_CG)
                if slot.kept is not None:
                    part = torch.zeros(slot.shape, device=slot.weight.device) if part is None else part
                    part = slot.kept.of(layout.tensor.sum(part, "the balanced gradients")).contiguous()
                add_to_gradient(holders, slot.weight, part, is_averaged)

    def _by_unit(self, group: Group, values_CT: Tensor) -> dict[Unit, Tensor]:
        cells = self._step.catalog.parts[group]
        if group.kind == "experts" and len(cells) == 1:
            return {unit: values_CT if unit.local is None else values_CT[unit.local.held] for unit in cells[0]}
        pairs = zip(cells, values_CT, strict=True)
        return {unit: values_T.expand(unit.num_cells, -1) for units, values_T in pairs for unit in units}
