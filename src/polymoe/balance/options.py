"""What each built-in method takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from polymoe.errors import UserError, suggest

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Nothing(BaseModel):
    pass


class _MGDA(BaseModel):
    epsilon: _Positive = 1e-3
    max_iters: PositiveInt = 100


class _CAGrad(BaseModel):
    c: float = Field(default=0.5, ge=0, allow_inf_nan=False)


class _UPGrad(BaseModel):
    reg_eps: _Positive = 1e-4


class _Score(BaseModel):
    steps: PositiveInt
    temperature: tuple[_Positive, _Positive] = (10.0, 1.0)
    anneal: Literal["linear", "exponential"] = "linear"


OPTIONS: dict[str, type[BaseModel]] = {
    "sum": _Nothing,
    "pcgrad": _Nothing,
    "mgda": _MGDA,
    "cagrad": _CAGrad,
    "upgrad": _UPGrad,
    "imtl": _Nothing,
    "score": _Score,
}


def checked_options(method: str, place: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults filled in."""
    known = list(OPTIONS[method].model_fields)
    for name in options:
        if name not in known:
            hint = suggest(name, known) if known else "It has no options."
            raise UserError(f"{place}: {method} does not take {name!r}. {hint}")
    try:
        return OPTIONS[method](**options).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        found = f"found {name}={options[name]!r}" if name in options else f"found no {name}"
        raise UserError(f"{place}: {found} for {method}. {first['msg']}.") from None
