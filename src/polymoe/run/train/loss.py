"""Cross-entropy per task, from logits that exist only for target positions and a chunk at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from polymoe.data import IGNORE, Batch
from polymoe.kernels import RowContext
from polymoe.kernels.devices import wide_float
from polymoe.models.language_model import LanguageModel
from polymoe.nn.load_balancing import Reduction

# Enough that the head's product is bound by arithmetic, not by reading its weight.
_CHUNK_TARGETS_CPU = 256
_CHUNK_TARGETS_GPU = 2048
# A CPU takes the softmax of about this many logits at a time, which stay in its cache.
_BLOCK_LOGITS_CPU = 1 << 20


# `hidden_states`, or something that gives the same.
Body = Callable[[LanguageModel, Batch], Tensor]
# Surrounds the head's passes for some of a microbatch's targets, which are counted in their order.
Record = Callable[[slice], AbstractContextManager[None]]


class TaskLosses:
    """Holds each task's sums over its targets. They stay on the device until they are read."""

    def __init__(self, num_tasks: int, device: torch.device) -> None:
        self.loss_T = torch.zeros(num_tasks, dtype=wide_float(device), device=device)
        self.targets_T = torch.zeros_like(self.loss_T)

    def add(self, task_N: Tensor, loss_N: Tensor) -> None:
        is_task_TN = torch.arange(len(self.loss_T), device=task_N.device)[:, None] == task_N
        self.loss_T += torch.where(is_task_TN, loss_N, 0).sum(dim=1, dtype=self.loss_T.dtype)
        self.targets_T += is_task_TN.sum(dim=1)

    def read(self, reduce: Reduction = lambda local: local) -> list[tuple[float, int]]:
        """Returns each task's summed loss and its number of targets."""
        return [
            (loss, int(targets)) for loss, targets in reduce(torch.stack([self.loss_T, self.targets_T], 1)).tolist()
        ]


def chunk_targets(on_cpu: bool) -> int:
    """Returns the most targets whose logits exist at once."""
    return _CHUNK_TARGETS_CPU if on_cpu else _CHUNK_TARGETS_GPU


def hidden_states(model: LanguageModel, batch: Batch) -> Tensor:
    """Returns [computed tokens, hidden], or a tensor rank's own of those. The experts skip padding."""
    context = RowContext(groups=batch.computed_task_ids.flatten().clamp(max=0))
    with model.labelled(batch.computed_task_ids, batch.position_ids):
        return model.hidden(batch.input_ids, batch.position_ids, context, batch.documents).flatten(0, 1)


def score_targets(
    model: LanguageModel,
    hidden_NH: Tensor,
    batch: Batch,
    losses: TaskLosses,
    weight_N: Tensor | None = None,
    record: Record = lambda _: nullcontext(),
) -> Tensor:
    """Adds each target's loss to `losses`.

    With a `weight_N` for each token, each chunk's weighted loss is backpropagated through the head at once, so that
    no logits are kept or recomputed. The result is then the gradient for `hidden_NH`, for the caller to pass on.
    """
    label_N, task_N = batch.labels.flatten(), batch.task_ids.flatten()
    grad_NH = torch.zeros_like(hidden_NH)
    num_chunks = -(-batch.num_targets // chunk_targets(hidden_NH.is_cpu))
    targets = (label_N == IGNORE).argsort(stable=True)[: batch.num_targets]  # unlike nonzero, never waits for a GPU
    size = -(-batch.num_targets // num_chunks) if num_chunks else 1
    for start in range(0, batch.num_targets, size):
        chunk = targets[start : start + size]
        places = chunk if batch.sources is None else batch.sources[chunk]
        rows = hidden_NH.detach()[places].requires_grad_(weight_N is not None)
        weight_N1 = None if weight_N is None else weight_N[chunk, None]
        with record(slice(start, start + size)):
            losses.add(task_N[chunk], _cross_entropy(model.logits(rows), label_N[chunk, None], weight_N1))
        if rows.grad is not None:
            grad_NH.index_add_(0, places, rows.grad)
    return grad_NH


def _cross_entropy(logits_NV: Tensor, label_N1: Tensor, weight_N1: Tensor | None) -> Tensor:
    """The gradient, softmax minus one-hot, takes the logits' place: autograd would need three more such tensors."""
    values_NV, losses = logits_NV.detach(), []
    edges = [] if weight_N1 is None else [get_gradient_edge(logits_NV)]
    height = _block_targets(logits_NV.is_cpu, logits_NV.shape[1])
    for start in range(0, len(values_NV), height):
        rows = slice(start, start + height)
        log_probabilities_BV = values_NV[rows].log_softmax(dim=-1, dtype=torch.float32)
        losses.append(loss_B1 := -log_probabilities_BV.gather(1, label_N1[rows]))
        if weight_N1 is not None:
            grad_BV = log_probabilities_BV.exp_().scatter_(1, label_N1[rows], torch.expm1(-loss_B1))
            values_NV[rows] = grad_BV.mul_(weight_N1[rows])
    if edges:
        torch.autograd.backward(edges, [values_NV])
    return torch.cat(losses)[:, 0]


def _block_targets(on_cpu: bool, vocabulary: int) -> int:
    """Returns the most targets whose probabilities exist at once. A softmax gives each thread whole rows."""
    threads = torch.get_num_threads()
    return threads * max(_BLOCK_LOGITS_CPU // vocabulary // threads, 1) if on_cpu else _CHUNK_TARGETS_GPU
