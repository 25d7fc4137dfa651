"""One optimizer step, from its microbatches to its metrics."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from polymoe.balance.balancer import Balancer
from polymoe.config import TrainConfig
from polymoe.data import Batch
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.monitor import Monitor
from polymoe.run.train.batches import Step, agree_on_step
from polymoe.run.train.loss import TaskLosses, score_targets, unrecorded
from polymoe.run.train.optimizer import build_optimizer, learning_rate
from polymoe.run.train.router_losses import OwnRouters, StockRouters


class Learner:
    def __init__(
        self, model: LanguageModel, settings: TrainConfig, task_names: Sequence[str], monitor: Monitor | None = None
    ) -> None:
        self.model, self.settings, self.task_names, self.monitor = model, settings, task_names, monitor
        self.routers = (StockRouters if model.routers is None else OwnRouters)(model, settings)
        self.balancer: Balancer | None = None
        if settings.recompute:
            model.enable_recomputation()

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        """Inspecting needs none."""
        return build_optimizer(self.model.module, self.settings)

    def step(
        self, step: int, batches: Sequence[Batch], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """`batches` are this rank's. The metrics are the whole step's, the same on every rank.

        The host first waits for a GPU when it reads them. `meanwhile` is its work until then.
        """
        self.model.parallel.step = step - 1
        losses, sizes = self._backward(batches, auxiliary=True)
        grad_norm = self.model.parallel.finish(self.settings.max_grad_norm)
        meanwhile()
        metrics = self._metrics(losses, sizes)
        metrics |= {"train/grad_norm": grad_norm.item(), "train/lr": learning_rate(self.settings, step)}
        if math.isfinite(metrics["train/loss"]) and math.isfinite(metrics["train/grad_norm"]):
            for group in self.optimizer.param_groups:
                group["lr"] = metrics["train/lr"]
            self.optimizer.step()
        else:
            metrics["train/skipped"] = 1
        self.optimizer.zero_grad()
        return metrics | self.routers.finish(update="train/skipped" not in metrics)

    def backward(self, batches: Sequence[Batch], auxiliary: bool = True) -> dict[str, float]:
        return self._metrics(*self._backward(batches, auxiliary))

    def _backward(self, batches: Sequence[Batch], auxiliary: bool) -> tuple[TaskLosses, Step]:
        """Every microbatch is normalised by the whole step's counts, so the division into them changes nothing."""
        model, step = self.model, agree_on_step(batches, self.model)
        # The monitor reads its ids on the host.
        pairs = [(batch, batch.to(model.device)) for batch in step.batches]
        self.routers.start([batch for _, batch in pairs])
        model.module.train()
        present = [self.task_names[task] for task in step.tasks]
        for number, weights_T in enumerate([None] if self.balancer is None else self.balancer.passes(present)):
            if number:
                self.routers.repeat()
            losses = self._pass(pairs, step, weights_T, auxiliary)
        return losses, step

    def _pass(
        self, pairs: Sequence[tuple[Batch, Batch]], step: Step, weights_T: torch.Tensor | None, auxiliary: bool
    ) -> TaskLosses:
        model, losses = self.model, TaskLosses(len(self.task_names), self.model.device)
        record = unrecorded if self.monitor is None else self.monitor.record
        record_head = record if self.monitor is not None and self.monitor.is_measuring else unrecorded
        per_target_T = torch.ones(len(self.task_names), device=model.device) if weights_T is None else weights_T
        per_target_T = per_target_T / max(step.num_targets, 1)

        def loss_of(pair: tuple[Batch, Batch]) -> torch.Tensor:
            batch, task_N = pair[1], pair[1].task_ids.flatten()
            weight_N = None if weights_T is None else weights_T[task_N]
            hidden_NH, router_loss = self.routers.forward(batch, step.num_tokens, weight_N)
            grad_NH = score_targets(model, hidden_NH, batch, losses, per_target_T[task_N], record_head)
            # The first term's value is of no interest: it only hands the head's gradient to the body.
            return (hidden_NH * grad_NH).sum() + (router_loss if auxiliary else 0)

        model.parallel.backward(loss_of, pairs, lambda pair: record(pair[0].task_ids, pair[0].example_ids))
        return losses

    def _metrics(self, losses: TaskLosses, step: Step) -> dict[str, float]:
        by_task, num_targets = losses.read(self.model.parallel.sum), max(step.num_targets, 1)
        metrics = {"train/loss": sum(loss for loss, _ in by_task) / num_targets, "train/tokens": step.num_tokens}
        for name, (loss, targets) in zip(self.task_names, by_task, strict=True):
            metrics[f"train/target_share/{name}"] = targets / num_targets
            if targets:
                metrics[f"train/loss/{name}"] = loss / targets
        return metrics
