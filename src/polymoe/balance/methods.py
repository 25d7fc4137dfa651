"""`polymoe.BalanceMethod` is the interface of every balancing method. The built-in ones can be given by name.

PCGrad is arXiv 2001.06782, MGDA 1810.04650, CAGrad 2110.14048 and UPGrad 2406.16232. IMTL-G is from Liu et al.,
"Towards Impartial Multi-task Learning" (ICLR 2021). Weights from scores follow ScaleZero, arXiv 2509.07945.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor

from polymoe.errors import UserError, require, suggest

# TorchJD's class for each method, and the solvers that it needs.
_WEIGHTINGS = {
    "pcgrad": ("PCGradWeighting", []),
    "mgda": ("MGDAWeighting", []),
    "cagrad": ("CAGradWeighting", ["cvxpy", "clarabel"]),
    "upgrad": ("UPGradWeighting", ["qpsolvers", "quadprog"]),
    "imtl": ("IMTLGWeighting", []),
}
# What fp32 leaves of an eigenvalue of zero, in a matrix of cosines.
_ROUNDING = 2e-6

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Situation:
    """The tasks that take part in one step, on one group of weights. Tensors are float64, on the CPU."""

    tasks: list[str]
    gram: Tensor | None  # [P, P], raw; None for a method that does not use gradients
    scores: Tensor  # [P], the latest observed; higher is better, and NaN is unknown
    step: int  # from 1
    generator: torch.Generator  # the same on every rank, and after a resume
    expert: tuple[str, int] | None = None  # the module's name and the expert's number; None for the whole model


class BalanceMethod:
    """Decides the tasks' weights. Subclass it for a method of your own, which every rank then runs."""

    uses_gradients = True

    def weights(self, situation: Situation) -> Tensor:
        """Returns one for each of `situation.tasks`. The update is Σ weight · gradient, so ones give the plain sum."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Returns what lasts between steps. For `polymoe.train` it must consist of JSON's types."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` returned."""


class _NoOptions(BaseModel):
    pass


class _MGDAOptions(BaseModel):
    epsilon: _Positive = 1e-3
    max_iters: PositiveInt = 100


class _CAGradOptions(BaseModel):
    c: float = Field(default=0.5, ge=0, allow_inf_nan=False)


class _UPGradOptions(BaseModel):
    reg_eps: _Positive = 1e-4


class _ScoreOptions(BaseModel):
    steps: PositiveInt
    temperature: tuple[_Positive, _Positive] = (10.0, 1.0)
    anneal: Literal["linear", "exponential"] = "linear"


_OPTIONS: dict[str, type[BaseModel]] = {
    "sum": _NoOptions,
    "pcgrad": _NoOptions,
    "mgda": _MGDAOptions,
    "cagrad": _CAGradOptions,
    "upgrad": _UPGradOptions,
    "imtl": _NoOptions,
    "score": _ScoreOptions,
}


def build_method(name: str, place: str, options: Mapping[str, Any]) -> BalanceMethod:
    """`place` is where the user gave the name and the options, for messages."""
    if name not in _OPTIONS:
        raise UserError(f"{place}: found the method {name!r}. {suggest(str(name), list(_OPTIONS))}")
    known = list(_OPTIONS[name].model_fields)
    for option in options:
        if option not in known:
            hint = suggest(option, known) if known else "It has no options."
            raise UserError(f"{place}: {name} does not take {option!r}. {hint}")
    try:
        checked = _OPTIONS[name](**options).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0])
        found = f"found {option}={options[option]!r}" if option in options else f"found no {option}"
        raise UserError(f"{place}: {found} for {name}. {first['msg']}.") from None
    if name in _WEIGHTINGS:
        return Surgery(name, place, **checked)
    return ByScore(**checked) if name == "score" else Sum()


class Sum(BalanceMethod):
    uses_gradients = False

    def weights(self, situation: Situation) -> Tensor:
        return torch.ones(len(situation.tasks))


class ByScore(BalanceMethod):
    """The weights are softmax(−score / τ), scaled to a mean of 1, so tasks that do worse weigh more. τ goes from the
    first temperature at step 1 to the second at `steps`, and stays there."""

    uses_gradients = False

    def __init__(self, steps: int, temperature: tuple[float, float], anneal: str) -> None:
        self._steps, (self._first, self._last), self._is_linear = steps, temperature, anneal == "linear"

    def temperature(self, step: int) -> float:
        progress = min((step - 1) / max(self._steps - 1, 1), 1)
        if self._is_linear:
            return self._first + progress * (self._last - self._first)
        return self._first * (self._last / self._first) ** progress

    def weights(self, situation: Situation) -> Tensor:
        is_known_P, weights_P = situation.scores.isfinite(), torch.ones_like(situation.scores)
        known = situation.scores[is_known_P]
        weights_P[is_known_P] = len(known) * (-known / self.temperature(situation.step)).softmax(dim=0)
        return weights_P


class Surgery(BalanceMethod):
    """TorchJD computes the weights from the Gram matrix."""

    def __init__(self, name: str, place: str, **options: Any) -> None:
        kind, solvers = _WEIGHTINGS[name]
        for package in ("torchjd", *solvers):
            require(package, "balance", place)
        from torchjd import aggregation, linalg

        if name == "upgrad":
            options = {"projector": linalg.QuadprogProjector(**options)}
        self._weighting = getattr(aggregation, kind)(**options)
        self._is_mean, self._inverts = name != "pcgrad", name == "imtl"

    def weights(self, situation: Situation) -> Tensor:
        gram_PP = situation.gram
        assert gram_PP is not None
        if len(gram_PP) == 1:  # CAGrad would stretch a lone gradient
            return torch.ones(1)
        if self._inverts:
            gram_PP = _without_rounding(gram_PP)
        # PCGrad draws from the global generator, on which the ranks differ and dropout depends.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.set_state(situation.generator.get_state())
            # No method depends on the scale, but TorchJD takes a trace below 1e-4 for zero, as a single expert has.
            weights_P = self._weighting(gram_PP / gram_PP.trace())
            situation.generator.set_state(torch.get_rng_state())
        return weights_P * len(gram_PP) if self._is_mean else weights_P


def _without_rounding(gram_PP: Tensor) -> Tensor:
    """Tasks with few tokens on an expert can have parallel gradients. An inverse must see that the rank is lower."""
    norm_P1 = gram_PP.diagonal().sqrt()[:, None]
    values_P, vectors_PP = torch.linalg.eigh(gram_PP / norm_P1 / norm_P1.T)
    root_PR = (norm_P1 * vectors_PP * values_P.clamp(min=0).sqrt())[:, values_P > _ROUNDING]
    return root_PR @ root_PR.T
