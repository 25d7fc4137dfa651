"""The `balance` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from polymoe.config.section import Section
from polymoe.config.task import name_in_file
from polymoe.errors import suggest

GRAM_METHODS = ("pcgrad", "mgda", "cagrad", "upgrad", "imtl")
METHODS = ("sum", *GRAM_METHODS, "score")


def _method(text: str, info: ValidationInfo) -> str:
    if ":" in text:
        return name_in_file(text, info)
    if text not in METHODS:
        raise ValueError(f"found {text!r}. {suggest(text, METHODS)} Your own is given as FILE.py:CLASS.")
    return text


def _score(text: str) -> str:
    stage, _, name = text.partition("/")
    if text != "train/loss" and (stage != "eval" or not name or "/" in name):
        raise ValueError(f"found {text!r}. Give train/loss, eval/loss, or a score such as eval/exact_match.")
    return text


class SamplingConfig(Section):
    every: NonNegativeInt = 0
    """Steps between changes of the tasks' shares; 0 is never."""
    rate: float = Field(default=0.2, gt=0, le=1)
    """How far the shares and the running Gram matrix move each time."""
    sharpness: NonNegativeFloat = 3.0
    """How strongly helpful tasks are favoured. At 0, the shares even out."""
    floor: float | None = Field(default=None, ge=0, le=1)
    """The smallest share of a task. Default: a quarter of an even share."""


class BalanceConfig(Section):
    method: Annotated[str, AfterValidator(_method)] = "sum"
    """One of the [methods](task-balancing.md#methods), or `FILE.py:CLASS` for [your
    own](../guides/task-balancing.md#write-your-own-method). Training executes that file."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The method's arguments."""
    per_expert: bool = False
    """Each routed expert gets task weights of its own. It needs a method that uses gradients, in exact mode."""
    mode: Literal["auto", "exact", "sketch"] = "auto"
    """[One backward pass or two](task-balancing.md#one-pass-or-two). `auto` is exact if that fits in `memory_gib`, and
    with `per_expert`."""
    memory_gib: PositiveFloat = 4.0
    """What a balanced step may keep."""
    buckets: PositiveInt = 16_384
    """The most that the sketch uses for each group of weights."""
    score: Annotated[str, AfterValidator(_score)] = "train/loss"
    """The metric that the method `score`, or your own, is told: `train/loss`, `eval/loss`, or a generated score such as
    `eval/exact_match`."""
    sampling: SamplingConfig = SamplingConfig()
    """[Adaptive sampling](task-balancing.md#adaptive-sampling) of the tasks."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.per_expert and self.method in ("sum", "score"):
            raise ValueError(f"has per_expert, which {self.method} cannot do. Choose from: {', '.join(GRAM_METHODS)}.")
        if self.per_expert and self.mode == "sketch":
            raise ValueError("has per_expert, which needs each task's gradient itself. Remove 'mode: sketch'.")
        return self
