"""What ranks ask of the memory that they share, what that leaves, and whether packed experts would fit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from polymoe.config.model import LoraConfig
from polymoe.run.forecast.memory import ACTIVATIONS, LOADING, OF_A_MICROBATCH, MemoryEstimate, MemoryPart
from polymoe.run.forecast.resources import Pool, shares_host
from polymoe.run.placement import Placement
from polymoe.run.train.plan import TrainingPlan


class Demand(NamedTuple):
    """What some ranks ask of the pool that they share."""

    pool: Pool
    ranks: int
    parts: list[MemoryPart]

    @property
    def size(self) -> float:
        return self.ranks * sum(part.size for part in self.parts)

    @property
    def least(self) -> float:
        return self.ranks * sum(part.least for part in self.parts)


def parts_in(parts: Sequence[MemoryPart], placement: Placement, on_host: bool) -> list[MemoryPart]:
    """Returns those that are in the host's memory, or those in the device's."""
    return [part for part in parts if shares_host(placement.device) or part.on_host == on_host]


def demands_on(parts: list[MemoryPart], placement: Placement, pools_by_rank: Sequence[Sequence[Pool]]) -> list[Demand]:
    pools = {pool.key: pool for own in pools_by_rank for pool in own}
    users = Counter(pool.key for own in pools_by_rank for pool in own)
    return [Demand(pool, users[key], parts_in(parts, placement, pool.on_host)) for key, pool in pools.items()]


def packing_that_fits(
    plan: TrainingPlan, estimate: MemoryEstimate, pools_by_rank: Sequence[Sequence[Pool]]
) -> list[str]:
    """Returns the change to the gentler format that makes the run fit. Full training must give way to LoRA, and is
    told so only if that alone would not do."""
    model, lora = plan.config.model, plan.config.model.lora or LoraConfig.model_validate({})
    precision = plan.placement.precision
    placement = replace(
        plan.placement, precision=precision._replace(base=torch.bfloat16 if precision.bf16 else precision.base)
    )

    def fits(tried: MemoryEstimate) -> bool:
        return all(demand.size <= demand.pool.free for demand in demands_on(tried.parts(), placement, pools_by_rank))

    def with_lora(quantization: str | None) -> MemoryEstimate:
        changes = {"lora": lora, "quantize": quantization}
        spec = replace(plan.spec, settings=plan.spec.settings.model_copy(update=changes))
        config = plan.config.model_copy(update={"model": model.model_copy(update=changes)})
        changed = plan._replace(config=config, placement=placement, spec=spec)
        return MemoryEstimate(changed.with_microbatch(estimate.microbatch_tokens))

    if not plan.spec.can_pack and model.quantize != "fp8":
        return []
    if fits(estimate):  # the advice is then read only if the run fails all the same
        return ["set model.quantize=int4"] if model.lora else []
    if model.lora is None and fits(with_lora(None)):
        return []
    found = next((quantization for quantization in ("fp8", "int4") if fits(with_lora(quantization))), None)
    return [] if found is None else [f"{'' if model.lora else 'add model.lora and '}set model.quantize={found}"]


def room_for_a_microbatch(demands: Sequence[Demand], host_share: float) -> float:
    """Returns what is left for a microbatch on the rank that has the least."""
    return min(
        min(pool.free, host_share if pool.on_host else math.inf) / ranks
        - sum(part.size for part in parts if part.name not in (*OF_A_MICROBATCH, LOADING))
        for pool, ranks, parts in demands
        if any(part.name == ACTIVATIONS for part in parts)
    )
