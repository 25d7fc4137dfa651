"""The tasks' gradients on the weights that train, taken from the monitor's pass."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from polymoe.errors import UserError
from polymoe.evidence.history import Group
from polymoe.monitor.catalog import Unit
from polymoe.monitor.step import Step
from polymoe.parallel.gradients import add_to_gradient
from polymoe.ranks.collectives import Ranks


class TaskGradients:
    """Made after the step's backward passes, on all ranks together. A step without examples has no Gram matrices."""

    def __init__(self, step: Step, keep: bool) -> None:
        self._step, self._catalog, world = step, step.coverage.catalog, Ranks.world()
        self.examples_T2 = world.sum(torch.from_numpy(step.halves.examples_T2.copy()), "the balancer's counts")
        has_examples = bool(self.examples_T2.any())
        refusal, grams = step.measure(world, needs_review=has_examples, keep=keep)
        if refusal:
            raise UserError(f"Balancing needs each task's gradient, which this step does not give. {refusal}")
        # [C, G, G], between halves.
        self.grams = {group: grams[group].double() for group in self._catalog.balanced if has_examples}

    @torch.no_grad()
    def reweigh(self, weights: Mapping[Group, Tensor]) -> None:
        """Adds Σ (w − 1) · g to each `.grad`, from weights [C, T]. What belongs to no task thus stays as it is."""
        ledger, layout = self._step.ledger, self._catalog.layout
        assert ledger is not None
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
            holders, change_CG = layout.holders(unit.share is not None), change_CT.repeat_interleave(2, dim=1).float()
            for slot in unit.slots:
                with torch.autocast(slot.weight.device.type, enabled=False):
                    part = ledger.weighted_sum(slot, change_CG.to(slot.weight.device))
                add_to_gradient(holders, slot.weight, part, is_averaged)
        ledger.sums.clear()

    def _by_unit(self, group: Group, values_CT: Tensor) -> dict[Unit, Tensor]:
        cells = self._catalog.parts[group]
        if group.kind == "experts" and len(cells) == 1:
            return {unit: values_CT if unit.share is None else values_CT[unit.share.held] for unit in cells[0]}
        pairs = zip(cells, values_CT, strict=True)
        return {unit: values_T.expand(unit.num_cells, -1) for units, values_T in pairs for unit in units}
