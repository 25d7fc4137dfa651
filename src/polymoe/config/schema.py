"""The typed schema of a config file. The docstrings of the keys become docs/reference/config.md (`make docs`)."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from polymoe.config.balance import BalanceConfig
from polymoe.config.model import ModelConfig
from polymoe.config.section import ConfigPath, NonEmptyText, Section, as_list
from polymoe.config.task import TaskConfig
from polymoe.errors import brief


def _count_or_auto(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would complain of only one of the two kinds."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"found {brief(value)}. Give a whole number above 0, or auto.") from None


def _watched_last(tasks: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
    """A task's place is its id, so the trained ones have the same ids whatever is watched."""
    return dict(sorted(tasks.items(), key=lambda item: item[1].is_watched))


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polymoe"


OverlapKind = Literal["auto", "none", "shared", "chunks", "weights", "paired", "resend"]
Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainConfig(Section):
    epochs: float | None = Field(default=None, gt=0, le=10_000)
    """In place of `steps`: how often [every example is seen](training.md#steps-and-epochs), times its task's weight."""
    steps: PositiveInt | None = Field(default_factory=lambda given: None if given.get("epochs") else 200)
    """Optimizer steps. Default: 200, unless there are `epochs`."""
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
    """`auto` is [bf16](training.md#precision) on NVIDIA's Ampere and newer GPUs and on AMD's, and where it is
    faster on a CPU with AVX-512 BF16 or AMX. Elsewhere it is fp32."""
    device: str = "auto"
    """A PyTorch device. `auto` is `cuda` where there is one, else `cpu`. Apple's `mps` is tested only on a simulated
    device."""
    backend: Literal["auto", "triton", "grouped_mm", "loop"] = "auto"
    """Chooses the experts' [kernel](cuda.md). `auto` goes by the device."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides random weights, adapters, the order of examples and dropout."""

    @property
    def last_step(self) -> int:
        """A run fills in the `steps` that its `epochs` come to, once it has read the tasks."""
        assert self.steps is not None
        return self.steps

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            found = "neither 'steps' nor 'epochs'" if self.steps is None else "both 'steps' and 'epochs'"
            raise ValueError(f"found {found}. Give one of them. An override removes the other with null.")
        return self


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


class PruneConfig(Section):
    tokens: PositiveInt = 32_768
    """About how many training tokens the experts are scored on, with an even share for each task. The candidates are
    checked on a quarter as many others."""


class WandbConfig(Section):
    project: NonEmptyText | None = None
    """Also sends metrics and heatmaps to this project."""


class ParallelConfig(Section):
    experts: PositiveInt = 1
    """Expert parallelism: how many ranks split the experts. It divides both the ranks and the experts."""
    tensor: PositiveInt = 1
    """[Tensor parallelism](distributed.md#tensor-parallelism): how many ranks compute each microbatch together."""
    shard: bool = False
    """Shards weights, gradients and optimizer state with FSDP2, instead of replicating them."""
    overlap: Annotated[list[OverlapKind], BeforeValidator(as_list)] = Field(default=["auto"], min_length=1)
    """How the messages of a pass are [overlapped](distributed.md#overlap). One kind needs no brackets."""
    exchange_dropout: float = Field(default=0.0, ge=0, le=1)
    """The chance that a step keeps tokens on their own rank. Results then depend on the layout."""
    fp8_dispatch: bool = False
    """In training, sends tokens to split experts [in FP8](distributed.md#tokens-in-fp8). It changes results."""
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
    tasks: Annotated[dict[NonEmptyText, TaskConfig], AfterValidator(_watched_last)] = Field(min_length=1)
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
    # These three are no part of a run, so they are not compared when it resumes.
    tune: Any = Field(default=None, exclude=True, repr=False)  # see tune.py; it may hold a password
    """The [search](search.md). Only `polymoe tune` reads and checks it, and it is not stored with a run."""
    ray: RayConfig = Field(default=RayConfig(), exclude=True)
    """For jobs [with `--ray`](distributed.md#ray). It is not stored with a run."""
    prune: PruneConfig = Field(default=PruneConfig(), exclude=True)
    """For [`polymoe prune`](../guides/prune.md). It is not stored with a run."""
    output: ConfigPath = Path("runs/default")
    """The [run folder](runs.md#the-run-folder)."""
    cache: ConfigPath = Field(default_factory=_default_cache)
    """For [tokenised data](data.md#cache). Default: `polymoe` in `XDG_CACHE_HOME`, or in `~/.cache`."""

    @model_validator(mode="after")
    def _epochs_fix_the_shares(self) -> Self:
        keys = [f"tasks.{name}.target" for name, task in self.tasks.items() if task.target]
        keys += ["balance.sampling.every"] * bool(self.balance.sampling.every)
        if self.train.epochs is not None and keys:
            raise ValueError(
                f"train.epochs fixes how often each example is seen, and {keys[0]} would change that. Remove it, or "
                "give train.steps instead."
            )
        return self

    @property
    def trained_tasks(self) -> dict[str, TaskConfig]:
        return {name: task for name, task in self.tasks.items() if not task.is_watched}
