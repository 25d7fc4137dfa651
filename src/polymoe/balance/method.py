"""`polymoe.BalanceMethod` is the interface of every balancing method, built in or the user's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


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
