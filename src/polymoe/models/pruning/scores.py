"""Scores experts and their units by what they add to the tokens of a task, and keeps the best.

With a token's routing weight s, an expert's output y, a unit's activation a and its column w of the down projection,
an expert scores Σ (s·‖y‖)² and a unit Σ (s·a)²·‖w‖². No gradient is taken: on Granite, scores from gradients did worse.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.kernels.activations import resolve_activation
from polymoe.kernels.linear import linear
from polymoe.kernels.packed import values_of
from polymoe.models.pruning.shapes import Prunable, Shape
from polymoe.models.pruning.trial import Selection
from polymoe.nn.block import Block, StackedWeight, stacked_weights
from polymoe.nn.replacing import replaced
from polymoe.nn.stacked_experts import activation_of


class Importance:
    """Adds up the tasks' scores. Each task has a total of 1 in each layer, so all count alike."""

    def __init__(self, blocks: Sequence[Block], whole: Shape, device: torch.device) -> None:
        self._experts: list[Any] = [block.experts.module for block in blocks]
        self.experts_LE = torch.zeros(len(blocks), whole.experts, device=device)
        self.units_LEI = torch.zeros(len(blocks), *whole, device=device)
        self._task = torch.zeros_like(self.experts_LE), torch.zeros_like(self.units_LEI)
        self._columns_LEI = torch.stack([_squared_columns(experts) for experts in self._experts])

    @contextmanager
    def record(self, weight_N: Tensor) -> Iterator[None]:
        """Put a microbatch's forward pass inside. Each token counts with its weight."""
        with ExitStack() as stack:
            for experts, *sums in zip(self._experts, *self._task, strict=True):
                stack.enter_context(replaced(experts, "forward", partial(_forward, experts, _Sums(*sums), weight_N)))
            yield

    def finish_task(self) -> None:
        experts_LE, units_LEI = self._task
        for total, own in ((self.experts_LE, experts_LE), (self.units_LEI, units_LEI.mul_(self._columns_LEI))):
            total += own / own.sum(dim=tuple(range(1, own.ndim)), keepdim=True).clamp(min=1e-30)
            own.zero_()

    def select(self, prunable: Prunable, shape: Shape) -> list[Selection]:
        return select(self.experts_LE.cpu(), self.units_LEI.cpu(), prunable, shape)


def select(experts_LE: Tensor, units_LEI: Tensor, prunable: Prunable, shape: Shape) -> list[Selection]:
    """Every group of a grouped router keeps equally many experts, and the order of what is kept stays as it was."""
    groups, (total, width) = prunable.groups, prunable.whole
    in_group_LGE = _best(experts_LE.unflatten(1, (groups, -1)), shape.experts // groups)
    kept_LE = (in_group_LGE + torch.arange(0, total, total // groups)[:, None]).flatten(1)
    together = prunable.units_together if shape.width < width else 1
    selections = []
    for kept_E, units_EI in zip(kept_LE, units_LEI, strict=True):
        runs_EB = _best(units_EI[kept_E].unflatten(1, (-1, together)).sum(dim=2), shape.width // together)
        selections.append(Selection(kept_E, (runs_EB[..., None] * together + torch.arange(together)).flatten(1)))
    return selections


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equals, such as the units of an expert that no token chose, the first are taken."""
    return scores.argsort(descending=True, stable=True)[..., :count].sort().values


class _Sums(NamedTuple):
    experts_E: Tensor
    units_EI: Tensor


def _forward(experts: Any, sums: _Sums, weight_N: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Computes the experts one by one, since the kernel shows neither their activations nor their outputs."""
    x_NH, expert_NK, routing_NK = (*args, *kwargs.values())
    (up, down), activation = stacked_weights(experts), resolve_activation(activation_of(experts))
    device = x_NH.device.type
    rounded_NH = x_NH.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x_NH.dtype)
    sorted_M, order_M = expert_NK.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_M, torch.arange(len(sums.experts_E) + 1).to(sorted_M)).tolist()
    y_NH = torch.zeros_like(x_NH, dtype=torch.float32)
    for expert, choices_R in enumerate(order_M.tensor_split(ends)[1:-1]):
        if not len(choices_R):
            continue
        token_R, routing_R = choices_R // expert_NK.shape[1], routing_NK.flatten()[choices_R].float()
        active_RI = activation(_project(up, expert, rounded_NH[token_R]))
        y_RH = _project(down, expert, active_RI.to(rounded_NH.dtype))
        if getattr(experts, "has_post_expert_norm", False):
            y_RH = experts._apply_post_expert_norm(y_RH, torch.full_like(token_R, expert))
        y_NH.index_add_(0, token_R, y_RH := y_RH.float() * routing_R[:, None])
        weight_R = weight_N[token_R]
        sums.experts_E[expert] += (y_RH.square().sum(dim=1) * weight_R).sum()
        sums.units_EI[expert] += active_RI.float().square().mul_((routing_R**2 * weight_R)[:, None]).sum(dim=0)
    return y_NH.to(x_NH.dtype)


def _project(side: StackedWeight, expert: int, rows: Tensor) -> Tensor:
    return linear(rows, values_of(side.matrix[expert], rows.dtype), None if side.bias is None else side.bias[expert])


def _squared_columns(experts: Any) -> Tensor:
    down = stacked_weights(experts)[1].matrix
    matrices = (values_of(down[expert], torch.float32).detach().float() for expert in range(len(down)))
    return torch.stack([matrix.square().sum(dim=0) for matrix in matrices])
