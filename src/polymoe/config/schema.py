"""The typed schema of a config file. docs/training.md describes every key."""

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
    StringConstraints,
    ValidationInfo,
    model_validator,
)

from polymoe.config.moe import MoeConfig
from polymoe.config.section import ConfigPath, Section, beside_config
from polymoe.config.task import TaskConfig


def _folder_or_hub_name(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = beside_config(value, info)
    is_local = isinstance(value, Path) or value.startswith((".", "/", "~")) or value.endswith(".json") or path.exists()
    return str(path) if is_local else value


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polymoe"


# An absolute path, or else a name on the hub.
ModelSource = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_folder_or_hub_name)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Section):
    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    targets: list[Literal["attention", "experts"]] = Field(["attention", "experts"], min_length=1)


class ModelConfig(Section):
    path: ModelSource | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    tokenizer: ModelSource | None = None
    lora: LoraConfig | None = None
    moe: MoeConfig | None = None
    upcycle: MoeConfig | None = None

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
        return self


class TrainConfig(Section):
    steps: PositiveInt = 200
    tokens_per_step: PositiveInt = 4096
    microbatch_tokens: PositiveInt = 1024
    seq_len: int = Field(default=512, ge=2)
    lr: NonNegativeFloat = 1e-4
    warmup_steps: NonNegativeInt | None = None
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    balance_coefficient: NonNegativeFloat | None = None
    correction_rate: NonNegativeFloat | None = None
    recompute: bool = False
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: str = "auto"
    seed: int = Field(default=0, ge=0, lt=2**63)


class EvalConfig(Section):
    every: NonNegativeInt = 50
    max_examples: PositiveInt | None = None


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    keep: PositiveInt = 2


class MonitorConfig(Section):
    every: NonNegativeInt = 25
    mode: Literal["auto", "exact", "sketch"] = "auto"
    memory_gib: PositiveFloat = 2.0
    buckets: PositiveInt = 16_384
    watch: list[str] = Field(default_factory=list)


class InspectConfig(Section):
    tokens: PositiveInt = 32_768


class WandbConfig(Section):
    project: Annotated[str, StringConstraints(min_length=1)] | None = None


class ParallelConfig(Section):
    experts: Literal[1] = 1


class BalanceConfig(Section):
    method: Literal["sum"] = "sum"


class Config(Section):
    model: ModelConfig
    tasks: dict[Annotated[str, StringConstraints(min_length=1)], TaskConfig] = Field(min_length=1)
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    monitor: MonitorConfig = MonitorConfig()
    inspect: InspectConfig = InspectConfig()
    wandb: WandbConfig = WandbConfig()
    parallel: ParallelConfig = ParallelConfig()
    balance: BalanceConfig = BalanceConfig()
    output: ConfigPath = Path("runs/default")
    cache: ConfigPath = Field(default_factory=_default_cache)
