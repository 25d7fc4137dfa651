"""One optimizer step, from its microbatches to its metrics."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch

from polymoe.config import TrainConfig
from polymoe.data import Batch
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.watcher import Monitor
from polymoe.run.loss import TaskLosses, score_targets, unrecorded
from polymoe.run.monitoring import number_examples
from polymoe.run.optimizer import build_optimizer, learning_rate
from polymoe.run.routers import OwnRouters, StockRouters


class Learner:
    def __init__(
        self, model: LanguageModel, settings: TrainConfig, task_names: Sequence[str], monitor: Monitor | None = None
    ) -> None:
        self.model, self.settings, self.task_names, self.monitor = model, settings, task_names, monitor
        self.routers = (StockRouters if model.routers is None else OwnRouters)(model, settings)
        if settings.recompute:
            model.enable_recomputation()

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        """Inspecting needs none."""
        return build_optimizer(self.model.module, self.settings)

    def step(self, step: int, batches: Sequence[Batch]) -> dict[str, float]:
        metrics = self.backward(batches)
        weights = [weight for weight in self.model.module.parameters() if weight.grad is not None]
        grad_norm = torch.nn.utils.get_total_norm([cast(torch.Tensor, weight.grad) for weight in weights])
        metrics |= {"train/grad_norm": grad_norm.item(), "train/lr": learning_rate(self.settings, step)}
        if math.isfinite(metrics["train/loss"]) and math.isfinite(metrics["train/grad_norm"]):
            if self.settings.max_grad_norm is not None:
                torch.nn.utils.clip_grads_with_norm_(weights, self.settings.max_grad_norm, grad_norm)
            for group in self.optimizer.param_groups:
                group["lr"] = metrics["train/lr"]
            self.optimizer.step()
        else:
            metrics["train/skipped"] = 1
        self.optimizer.zero_grad()
        return metrics | self.routers.finish(update="train/skipped" not in metrics)

    def backward(self, batches: Sequence[Batch], auxiliary: bool = True) -> dict[str, float]:
        """Every microbatch is normalised by the whole step's counts, so the division into them changes nothing."""
        num_tokens, num_targets = sum(b.num_tokens for b in batches), sum(b.num_targets for b in batches)
        batches = [batch.to(self.model.device) for batch in number_examples(batches)]
        self.routers.start(batches)
        self.model.module.train()
        losses = TaskLosses(len(self.task_names), self.model.device)
        record = unrecorded if self.monitor is None else self.monitor.record
        record_head = record if self.monitor is not None and self.monitor.is_measuring else unrecorded
        for batch in batches:
            with record(batch.task_ids, batch.example_ids):
                hidden_NH, router_loss = self.routers.forward(batch, num_tokens)
                grad_NH = score_targets(self.model, hidden_NH, batch, losses, 1 / max(num_targets, 1), record_head)
                # The first term's value is of no interest: it only hands the head's gradient to the body.
                ((hidden_NH * grad_NH).sum() + (router_loss if auxiliary else 0)).backward()

        metrics = {"train/loss": losses.loss_T.sum().item() / max(num_targets, 1), "train/tokens": num_tokens}
        for name, (loss, targets) in zip(self.task_names, losses.read(), strict=True):
            metrics[f"train/target_share/{name}"] = targets / max(num_targets, 1)
            if targets:
                metrics[f"train/loss/{name}"] = loss / targets
        return metrics
