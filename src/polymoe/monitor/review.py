"""Decides whether a step's gradients were split by task. One rank's refusal is everyone's."""

from polymoe.monitor import refusals
from polymoe.monitor.catalog import Catalog
from polymoe.monitor.ledger import Ledger
from polymoe.parallel.ranks import Ranks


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
