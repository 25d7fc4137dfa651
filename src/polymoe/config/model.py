"""The `model` section: which model, and which of its weights train."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from polymoe.config.section import NonEmptyText, Section, as_list, beside_config


def _folder_or_hub_name(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = beside_config(value, info)
    is_local = isinstance(value, Path) or value.startswith((".", "/", "~")) or value.endswith(".json") or path.exists()
    return str(path) if is_local else value


# An absolute path, or else a name on the hub.
ModelSource = Annotated[NonEmptyText, BeforeValidator(_folder_or_hub_name)]
LoraTarget = Literal["attention", "experts", "mlp", "router", "embeddings"]


class LoraConfig(Section):
    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """The update is scaled by `alpha / rank`. Default: the rank."""
    targets: Annotated[list[LoraTarget], BeforeValidator(as_list)] = Field(["attention", "experts"], min_length=1)
    """[Which weights](../guides/fine-tune.md#what-lora-trains) get adapters. `mlp` is dense blocks and shared experts,
    and `embeddings` includes the head."""
    layers: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The numbers of the layers that get adapters, from 0. The embeddings are in no layer. Default: all."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The chance that an input of an adapter is dropped in training. It rules out shared prefixes and CUDA graphs."""


class MoeConfig(Section):
    """None leaves an option at the layer's default. The layer itself checks how its options combine."""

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


class ModelConfig(Section):
    path: ModelSource | None = None
    """A hub name or a folder, for pretrained weights. It may also be a run folder or a PEFT adapter, to
    [start from that](../guides/go-on.md). A `.json` file is a transformers config, and starts from random weights."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides the transformers config. Without `path` it is the whole config, with a `model_type`; `vocab_size` then
    defaults to the tokenizer's."""
    tokenizer: ModelSource | None = None
    """A hub name or a folder. Required without `path`. Default: the model's."""
    quantize: Literal["int4", "fp8"] | None = None
    """[Packs the experts](../guides/quantised.md) of a wide checkpoint as they load. They are then frozen, so training
    needs `lora`. A quantised checkpoint needs no setting."""
    new_tokens: Annotated[list[NonEmptyText], BeforeValidator(as_list)] = Field(default_factory=list)
    """Texts that each [become one token](../guides/fine-tune.md#new-tokens). Under `lora`, their rows of the embedding
    and the head train too."""
    lora: LoraConfig | None = None
    """With this section, only adapters train. Without it, all weights do. A bare `lora:` takes the defaults."""
    moe: MoeConfig | None = None
    """Gives a model from scratch [polymoe's own layers](../guides/upcycle.md), with random weights."""
    upcycle: MoeConfig | None = None
    """[Turns a dense model into an MoE](../guides/upcycle.md) by copying its blocks."""

    @property
    def from_scratch(self) -> bool:
        return self.path is None or self.path.endswith(".json")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.path is None and "model_type" not in self.config:
            raise ValueError("names no model. Give 'path', or a 'config' with a 'model_type' to start from scratch.")
        if self.path is None and self.tokenizer is None:
            raise ValueError("has a 'config' but no 'tokenizer'. Give a tokenizer's hub name or folder.")
        if self.moe is not None and (self.upcycle is not None or not self.from_scratch):
            raise ValueError("has 'moe', which would throw away pretrained blocks. Use only 'upcycle' to keep them.")
        if self.quantize is not None and (self.from_scratch or self.upcycle is not None):
            raise ValueError("has 'quantize', which packs only the experts of a pretrained MoE. Remove it.")
        return self
