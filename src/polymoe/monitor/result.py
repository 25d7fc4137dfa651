"""`Monitor.finish` returns what one step showed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymoe.evidence.routing import Routing


class Conflict(NamedTuple):
    """Conflict is minus the raw cosine. A task without gradient has NaN, which the mean and maximum leave out."""

    matrix: Tensor
    mean: Tensor
    max: Tensor


def _conflict(gram: Tensor) -> Conflict:
    norm = gram.diagonal(dim1=-2, dim2=-1).double().sqrt()
    norm = norm.masked_fill(norm == 0, torch.nan)
    matrix = (-gram / norm[..., :, None] / norm[..., None, :]).clamp(-1, 1).float()
    pairs = matrix.masked_fill(torch.eye(gram.shape[-1], dtype=torch.bool), torch.nan).flatten(-2)
    mean = pairs.nanmean(dim=-1)
    return Conflict(matrix, mean, torch.where(mean.isnan(), mean, pairs.nan_to_num(-1).amax(dim=-1)))


@dataclass(frozen=True, eq=False)
class StepResult:
    """Tensors are on the CPU. The Gram matrices are empty on a step that was not measured.

    They are of the whole gradient, except for `own_overall`.
    """

    tasks: list[str]
    present: Tensor  # [T], bool
    gram: dict[str, Tensor]  # [E, T, T] for experts, else [T, T]
    input_gram: dict[str, Tensor]
    routing: dict[str, Routing]
    overall: Tensor | None  # of all MoE layers together, or without any of the first group
    own_overall: Tensor | None  # the same without the prefix
    loss_scale: float

    def conflict(self, name: str) -> Conflict:
        return _conflict(self.gram[name])

    def norms(self, name: str) -> Tensor:
        """Returns each task's gradient norm, without the loss scale."""
        return self.gram[name].diagonal(dim1=-2, dim2=-1).clamp(min=0).sqrt() / self.loss_scale

    def metrics(self) -> dict[str, float]:
        """Returns flat scalars for a log. Those that are undefined in this step are left out."""
        metrics: dict[str, Any] = {}
        if layers := list(self.routing.values()):
            imbalances, present = [layer.imbalance for layer in layers], self.present.numpy()
            metrics["routing/imbalance"], metrics["routing/imbalance_max"] = np.mean(imbalances), max(imbalances)
            metrics["routing/idle_experts"] = sum(layer.idle_experts for layer in layers)
            metrics |= self._by_task("routing/entropy", np.mean([layer.entropy for layer in layers], axis=0).tolist())
            if (pairs := np.triu(present[:, None] & present, 1)).any():
                metrics["routing/divergence"] = np.mean([layer.divergence[pairs] for layer in layers])
        if self.overall is not None and self.own_overall is not None:
            _, mean, most = _conflict(self.own_overall)
            metrics |= {"monitor/conflict_mean": mean.item(), "monitor/conflict_max": most.item()}
            metrics |= self._by_task("monitor/grad_norm", (self.overall.diagonal().sqrt() / self.loss_scale).tolist())
        return {key: float(value) for key, value in metrics.items() if np.isfinite(value)}

    def _by_task(self, prefix: str, values: list[float]) -> dict[str, float]:
        rows = zip(self.tasks, values, self.present.tolist(), strict=True)
        return {f"{prefix}/{task}": value for task, value, present in rows if present}
