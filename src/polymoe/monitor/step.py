"""What the monitor holds from a step's first microbatch until `finish`, and whether that step can be trusted."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from polymoe.evidence.history import Group, History
from polymoe.monitor import refusals
from polymoe.monitor.capture.experts import ChoiceCounts
from polymoe.monitor.capture.fsdp import GatheredWeights
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.gram.accumulator import Buckets, Ledger
from polymoe.monitor.labels import Halves
from polymoe.ranks.collectives import Ranks


def standing_refusals(catalog: Catalog) -> list[str]:
    """Inside a split experts module the rows are other ranks' tokens, whose tasks only the kernel knows."""
    return [
        refusals.off_the_kernel(name)
        for module, name in catalog.names.items()
        if module in catalog.layout.split
        and (module not in catalog.kernel_slots or not catalog.traced_weights.isdisjoint(module.parameters()))
    ]


def refusal_of(world: Ranks, refused: list[str], ledger: Ledger | None) -> str | None:
    own = refused[:1], ledger is not None and ledger.has_backward, set() if ledger is None else ledger.packed
    firsts, have_backward, packed = zip(*world.gather(own, "the monitor's refusals"), strict=True)
    first = next((refusal for part in firsts for refusal in part), None)
    if ledger is None:
        return first
    catalog, all_packed = ledger.catalog, set().union(*packed)
    for body, name in catalog.names.items():
        if name in all_packed and catalog.is_leaky(body):
            return refusals.leak(name)
    if first is not None:
        return first
    if not any(have_backward):
        return "No gradient reached a watched module. Run both the forward and the backward pass inside `record`."
    if world.size > 1 and catalog.traced_weights:
        ledger.audit.sum_over(
            world, [slot for weight, slot in catalog.slots.items() if weight in catalog.traced_weights]
        )
    return refusals.unexplained(weights) if (weights := ledger.audit.unexplained()) else None


class Coverage:
    """The weights that a step traces, with all that follows from them."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.gathered, self.refusals = catalog, GatheredWeights(catalog), standing_refusals(catalog)


class Measurement(NamedTuple):
    refusal: str | None
    grams: dict[Group, Tensor]  # [C, 2T, 2T], between halves


class Step:
    """`is_due` is whether the monitor wants its gradients. A balancer may want them too, by `coverage`."""

    def __init__(self, coverage: Coverage, history: History, is_due: bool, buckets: Buckets, seed: int) -> None:
        self.coverage, self.is_due = coverage, is_due
        num_tasks, is_traced = len(history.tasks), is_due or bool(coverage.catalog.balanced)
        # New on every step, or the sketch's error would never average out.
        salt, sketch_seed = np.random.SeedSequence([seed, history.step + 1]).generate_state(2).tolist()
        self.halves = Halves(num_tasks, salt, Ranks.world().rank)
        self.counts = ChoiceCounts(history.routed, 2 * num_tasks)
        self.refusals = list(coverage.refusals if is_traced else ())
        self.ledger: Ledger | None = None
        if is_traced and not self.refusals:
            self.ledger = Ledger(coverage.catalog, 2 * num_tasks, buckets, sketch_seed, self.refusals)
        self.loss_examples = 0  # given to `record_losses`
        self.is_closed = False  # further passes repeat the same examples
        self._measurement: Measurement | None = None

    def measure(self, world: Ranks, needs_review: bool, keep: bool = False) -> Measurement:
        """On all ranks together, the first time. With `keep`, the ledger holds on to the gradients."""
        if self._measurement is None:
            refusal = refusal_of(world, self.refusals, self.ledger) if needs_review else None
            grams = {} if self.ledger is None or refusal else self.ledger.grams(world, keep)
            self._measurement, self.is_closed = Measurement(refusal, grams), True
        return self._measurement


def by_task(gram_CGG: Tensor) -> Tensor:
    """[C, T, T]"""
    return gram_CGG.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).sum(dim=(2, 4))
