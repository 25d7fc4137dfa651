"""The typed schema of a config file. The docstrings of the keys become docs/reference/config.md (`make docs`)."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from polymoe.config.balance import BalanceConfig
from polymoe.config.section import ConfigPath, NonEmptyText, Section, as_list, beside_config
from polymoe.config.task import TaskConfig
from polymoe.errors import brief


def _folder_or_hub_name(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = beside_config(value, info)
    is_local = isinstance(value, Path) or value.startswith((".", "/", "~")) or value.endswith(".json") or path.exists()
    return str(path) if is_local else value


def _count_or_auto(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would complain of only one of the two kinds."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"found {brief(value)}. Give a whole number above 0, or auto.") from None


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polymoe"


OverlapKind = Literal["auto", "none", "shared", "chunks", "weights", "paired", "resend"]
# An absolute path, or else a name on the hub.
ModelSource = Annotated[NonEmptyText, BeforeValidator(_folder_or_hub_name)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Section):
    rank: PositiveInt = 8
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """The update is scaled by `alpha / rank`. Default: the rank."""
    targets: list[Literal["attention", "experts"]] = Field(["attention", "experts"], min_length=1)
    """The linear layers of attention modules, and the routed experts."""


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
    """A hub name or a folder, for pretrained weights. A `.json` file is a transformers config, and starts from random
    weights."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides the transformers config. Without `path` it is the whole config, with a `model_type`; `vocab_size` then
    defaults to the tokenizer's."""
    tokenizer: ModelSource | None = None
    """A hub name or a folder. Required without `path`. Default: the model's."""
    quantize: Literal["int4", "fp8"] | None = None
    """[Packs the experts](../guides/quantised.md) of a wide checkpoint as they load. They are then frozen, so training
    needs `lora`. A quantised checkpoint needs no setting."""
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


class TrainConfig(Section):
    steps: PositiveInt = 200
    """Optimizer steps."""
    tokens_per_step: PositiveInt = 4096
    """At most this many non-padding tokens over all ranks, but at least one example."""
    microbatch_tokens: Annotated[Literal["auto"] | PositiveInt, WrapValidator(_count_or_auto)] = "auto"
    """Tokens computed in one forward pass. `auto` [goes by the free memory](memory.md#the-size-of-a-microbatch), and a
    lower number saves memory."""
    share_prefixes: bool = True
    """Computes the leading tokens that examples [share](training.md#shared-prefixes) once in a microbatch, wherever
    that changes results only by rounding."""
    seq_len: int | None = Field(default=None, ge=2)
    """Cuts prompts and chats at [this many tokens](data.md#long-examples), and splits documents there. Default: nothing
    is cut, and documents are split at 512."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate of AdamW."""
    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Default: 5% of the steps."""
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The last step's share of the peak rate, unless that is constant."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices, not on biases or norms."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clips the whole gradient's norm. `null` turns clipping off."""
    balance_coefficient: NonNegativeFloat | None = None
    """The weight of the [load-balancing loss](training.md#the-load-balancing-loss). Default: the model's
    `router_aux_loss_coef` times the experts that a token chooses, which is the same strength; 0 if it has none, and
    0.01 for polymoe's own layers."""
    correction_rate: NonNegativeFloat | None = None
    """How far each correction bias moves toward even load after a step. Default: 0.001 in polymoe's own layers, else
    0."""
    recompute: bool = False
    """Activation checkpointing: runs each layer again in backward instead of keeping its activations."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is [bf16](training.md#precision) on Ampere and newer GPUs, and where it is faster on a CPU with
    AVX-512 BF16 or AMX. Elsewhere it is fp32."""
    device: str = "auto"
    """A PyTorch device. `auto` is `cuda` where there is one, else `cpu`. Apple's `mps` is tested only on a simulated
    device."""
    backend: Literal["auto", "triton", "grouped_mm", "loop"] = "auto"
    """Chooses the experts' [kernel](cuda.md). `auto` goes by the device."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides random weights, adapters, the order of examples and dropout."""


class EvalConfig(Section):
    every: NonNegativeInt = 50
    """Steps between evaluations. There is always one before and one after; 0 means only those."""
    max_examples: PositiveInt | None = None
    """The most of each task: a sample spread over its holdout, or the first of its `eval` source. Default: all."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints. The last step and each new best are always saved; 0 means only those."""
    keep: PositiveInt = 2
    """How many of the latest to keep, besides the best."""


class MonitorConfig(Section):
    every: NonNegativeInt = 25
    """Steps between measurements; 0 is never. Routing is counted on every step."""
    mode: Literal["auto", "exact", "sketch"] = "auto"
    """`auto` is [exact](monitor.md#exact-or-sketch) if that fits in `memory_gib`. The run says which it chose."""
    memory_gib: PositiveFloat = 2.0
    """What a measured step may keep. A sketch that does not fit gets fewer buckets, down to 256."""
    buckets: PositiveInt = 16_384
    """The most that the sketch uses for each expert."""
    watch: list[str] = Field(default_factory=list)
    """More modules, by name or pattern, such as `["*.self_attn", lm_head]`. `""` is the whole model."""


class InspectConfig(Section):
    tokens: PositiveInt = 32_768
    """The most that it reads."""


class WandbConfig(Section):
    project: NonEmptyText | None = None
    """Also sends metrics and heatmaps to this project."""


class ParallelConfig(Section):
    experts: PositiveInt = 1
    """Expert parallelism: how many ranks split the experts. It divides both the ranks and the experts."""
    shard: bool = False
    """Shards weights, gradients and optimizer state with FSDP2, instead of replicating them."""
    overlap: Annotated[list[OverlapKind], BeforeValidator(as_list)] = Field(default=["auto"], min_length=1)
    """How the all-to-all is [overlapped](distributed.md#overlap). One kind needs no brackets."""
    exchange_dropout: float = Field(default=0.0, ge=0, le=1)
    """The chance that a step keeps tokens on their own rank. Results then depend on the layout."""
    timeout: PositiveFloat = 1800.0
    """Seconds that a rank waits for the others."""


class RayConfig(Section):
    resources: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """What each rank reserves, by Ray's names. Default: one CPU, and a GPU if used."""
    restarts: NonNegativeInt = 3
    """How often a job starts again after losing a worker."""


class Config(Section):
    model: ModelConfig
    """The model, and which of its weights train."""
    tasks: dict[NonEmptyText, TaskConfig] = Field(min_length=1)
    """Each task by its name. See [Data formats](data.md)."""
    train: TrainConfig = TrainConfig()
    """The optimizer's steps. See [The training step](training.md)."""
    eval: EvalConfig = EvalConfig()
    """[Evaluation](../guides/evaluate.md) on each task's eval examples."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """When a run [saves](runs.md#checkpoints)."""
    monitor: MonitorConfig = MonitorConfig()
    """Measurements of the [tasks' gradients](monitor.md)."""
    inspect: InspectConfig = InspectConfig()
    """For [`polymoe inspect`](monitor.md#inspecting)."""
    wandb: WandbConfig = WandbConfig()
    """Weights & Biases, which needs `pip install '.[wandb]'`."""
    parallel: ParallelConfig = ParallelConfig()
    """How the model is [spread over the ranks](../guides/distributed.md)."""
    balance: BalanceConfig = BalanceConfig()
    """[Task balancing](task-balancing.md)."""
    # These two are no part of a run, so they are not compared when it resumes.
    tune: Any = Field(default=None, exclude=True, repr=False)  # see tune.py; it may hold a password
    """The [search](search.md). Only `polymoe tune` reads and checks it, and it is not stored with a run."""
    ray: RayConfig = Field(default=RayConfig(), exclude=True)
    """For jobs [with `--ray`](distributed.md#ray). It is not stored with a run."""
    output: ConfigPath = Path("runs/default")
    """The [run folder](runs.md#the-run-folder)."""
    cache: ConfigPath = Field(default_factory=_default_cache)
    """For [tokenised data](data.md#cache). Default: `polymoe` in `XDG_CACHE_HOME`, or in `~/.cache`."""
