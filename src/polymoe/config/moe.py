"""The `model.moe` and `model.upcycle` sections. The layer itself checks how its options combine."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from polymoe.config.section import Section


class MoeConfig(Section):
    """None leaves an option at the layer's default."""

    experts: PositiveInt = 8
    """Routed experts in each layer."""
    top_k: PositiveInt = 2
    """How many of them each token chooses."""
    layers: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The numbers of the layers to replace, from 0. Default: all."""
    expert_size: PositiveInt | None = None
    """The width inside an expert. Not under `upcycle`. Default: the block's width."""
    shared_expert_size: PositiveInt | None = None
    """Adds an expert of this width that sees every token."""
    gate_shared_expert: bool | None = None
    """Scales the shared expert's output by a learned sigmoid. Default: `false`."""
    scores: Literal["softmax", "sigmoid"] | None = None
    """From the router's logits to its scores. Default: `softmax`."""
    normalize: bool | None = None
    """Divides the chosen scores by their sum. Default: if `top_k` > 1."""
    scale: PositiveFloat | None = None
    """Multiplies the routing weights. Default: `1`."""
    correction_bias: bool | None = None
    """Selects by score plus a bias, which `train.correction_rate` moves. Default: `false`."""
    groups: PositiveInt | None = None
    """Divides the experts into equal groups, for `top_groups`."""
    top_groups: PositiveInt | None = None
    """A token chooses only within so many of its best groups."""
    one_per_group: bool | None = None
    """Makes `top_k` equal groups, with one winner from each. Default: `false`."""
    experts_by_task: dict[str, list[NonNegativeInt]] | None = None
    """The experts open to each task, by its name, such as `{math: [0, 1, 2, 3], code: [2, 3, 4, 5, 6, 7]}`."""
    capacity_factor: PositiveFloat | None = None
    """An expert takes at most this multiple of its even share of a training microbatch. Default: no limit."""
    eval_capacity_factor: PositiveFloat | None = None
    """The same in evaluation. Default: no limit."""
    batch_priority: bool | None = None
    """Fills that capacity by descending top score instead of by position. Default: `false`."""
    balance_scope: Literal["step", "microbatch", "example"] | None = None
    """Over what the [load-balancing loss](moe-layer.md#options) counts the experts' shares. Default: `step`."""
    z_coefficient: NonNegativeFloat | None = None
    """The weight of the loss on large router logits. Default: `0`."""
    orthogonality_coefficient: NonNegativeFloat | None = None
    """The weight of the loss on similar rows of the router. Default: `0`."""
    orthogonality_per_group: bool | None = None
    """That loss compares only rows of the same group. Default: `false`."""
