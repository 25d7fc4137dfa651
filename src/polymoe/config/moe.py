"""The `model.moe` and `model.upcycle` sections. The layer itself checks how its options combine."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from polymoe.config.section import Section


class MoeConfig(Section):
    """None leaves an option at the layer's default."""

    experts: PositiveInt = 8
    top_k: PositiveInt = 2
    layers: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    expert_size: PositiveInt | None = None
    shared_expert_size: PositiveInt | None = None
    gate_shared_expert: bool | None = None
    scores: Literal["softmax", "sigmoid"] | None = None
    normalize: bool | None = None
    scale: PositiveFloat | None = None
    correction_bias: bool | None = None
    groups: PositiveInt | None = None
    top_groups: PositiveInt | None = None
    one_per_group: bool | None = None
    experts_by_task: dict[str, list[NonNegativeInt]] | None = None
    capacity_factor: PositiveFloat | None = None
    eval_capacity_factor: PositiveFloat | None = None
    batch_priority: bool | None = None
    balance_scope: Literal["step", "microbatch", "example"] | None = None
    z_coefficient: NonNegativeFloat | None = None
    orthogonality_coefficient: NonNegativeFloat | None = None
    orthogonality_per_group: bool | None = None
