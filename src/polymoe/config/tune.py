"""The `tune` section. Only `polymoe tune` checks it, so that it never stands in the way of training."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from polymoe.config.section import NonEmptyText, Section


class Dimension(Section):
    """The values that one key may take: a range, or choices."""

    low: int | float | None = None
    """The start of a range. The range is of whole numbers if the key is, or under `model.config` if both ends are
    written so."""
    high: int | float | None = None
    """Its end, above `low`."""
    log: bool = False
    """Draws evenly on a logarithmic scale. `low` must be above 0."""
    choices: list[Any] | None = Field(default=None, min_length=1)
    """Any YAML values, instead of a range. The list may also stand in place of the section."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.choices is not None:
            if self.model_fields_set != {"choices"}:
                raise ValueError("has both choices and a range. Keep one.")
        elif self.low is None or self.high is None:
            raise ValueError("has no complete range. Give 'low' and 'high', or a list of choices.")
        elif self.low >= self.high:
            raise ValueError(f"found low {self.low} and high {self.high}. Make 'low' the smaller.")
        elif self.log and self.low <= 0:
            raise ValueError(f"found low {self.low}, which has no logarithm. Raise it above 0, or drop 'log'.")
        return self

    @property
    def corners(self) -> list[Any]:
        return self.choices or [self.low, self.high]


def _dimension(value: Any) -> Any:
    if not isinstance(value, list | dict):
        raise ValueError(f"found {value!r}. Give a range such as {{low: 1, high: 4}}, or a list of choices.")
    return {"choices": value} if isinstance(value, list) else value


def _dotted(space: Any) -> Any:
    """`train: {lr: ...}`, which an override makes of a new key, is `train.lr`."""
    if not isinstance(space, dict):
        return space
    flat: dict[str, Any] = {}
    for key, value in space.items():
        is_section = isinstance(value, dict) and value and all(isinstance(v, dict | list) for v in value.values())
        if is_section and "choices" not in value:
            flat |= {f"{key}.{inner}": dimension for inner, dimension in _dotted(value).items()}
        else:
            flat[key] = value
    return flat


def _directions(objective: Any) -> Any:
    names = [objective] if isinstance(objective, str) else objective
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return objective
    for name in names:
        if not name.split("/")[:2][-1].endswith("loss"):
            raise ValueError(f"found {name!r}, which is no loss. Give its direction, as in {{{name}: max}}.")
    return dict.fromkeys(names, "min")


_Space = dict[NonEmptyText, Annotated[Dimension, BeforeValidator(_dimension)]]
_Objective = dict[NonEmptyText, Literal["min", "max"]]


class TuneConfig(Section):
    space: Annotated[_Space, BeforeValidator(_dotted)] = Field(min_length=1)
    """A range or a list of choices for each dotted key. `output`, `cache`, `train.device`, `tune` and `ray` cannot be
    searched."""
    trials: PositiveInt = 20
    """How many there are in all, with the pruned and the failed."""
    objective: Annotated[_Objective, BeforeValidator(_directions)] = Field(default={"eval/loss": "min"}, min_length=1)
    """Any [metrics](runs.md#metrics) with their directions, as in `{eval/loss: min, train/tokens_per_second: max}`. A
    loss, or a list of losses, needs no direction. A trial's score is the last logged value."""
    prune: bool = True
    """Stops bad trials early. With several metrics as the objective, nothing is pruned."""
    prune_after: PositiveInt | None = None
    """The earliest step at which trials are compared. Default: a tenth of the steps."""
    concurrent: PositiveInt = 1
    """Trials at once. Each gets GPUs of its own, or an equal share of the cores."""
    keep: NonNegativeInt = 1
    """How many of the best trials keep their checkpoints. The others' are deleted when they end."""
    seed: NonNegativeInt = 0
    """Decides the draws. Trials all have the same `train.seed`."""
    storage: NonEmptyText | None = Field(default=None, repr=False)
    """A [database URL](search.md#several-machines). Default: a file in `output`."""
    name: NonEmptyText | None = None
    """The study's name in that database. Default: the name of `output`."""
