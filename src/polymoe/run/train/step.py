"""One optimizer step, from its microbatches to its metrics."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polymoe.config import TrainConfig
from polymoe.data import IGNORE, Batch
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.labels import Packing
from polymoe.monitor.monitor import Monitor, finish_or_give_up
from polymoe.run.train.batches import Microbatch, StepBatches, agree_on_step
from polymoe.run.train.graphs import BodyGraphs
from polymoe.run.train.loss import TaskLosses, hidden_states, score_targets
from polymoe.run.train.optimizer import build_optimizer, learning_rate
from polymoe.run.train.router_losses import RouterLosses
from polymoe.run.train.task_weights import TaskWeights


class Trainer:
    """Takes optimizer steps. Without `task_weights`, the tasks' losses are simply summed.

    `spare_bytes` is the device's memory that nothing else in the job needs. CUDA graphs may take it.
    """

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainConfig,
        tasks: Sequence[str],
        monitor: Monitor | None = None,
        task_weights: TaskWeights | None = None,
        say: Callable[[str], None] = print,
        spare_bytes: float = 0,
    ) -> None:
        self.model, self.passes = model, ForwardBackward(model, settings, tasks, monitor, spare_bytes)
        self.optimizer, self.router_losses = build_optimizer(model.module, settings), self.passes.router_losses
        self._settings, self._monitor, self._task_weights, self._say = settings, monitor, task_weights, say

    def step(
        self, number: int, batches: Sequence[Batch], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Trains on this rank's `batches`, and returns the whole step's metrics, which are the same on every rank."""
        replays = self.passes.graphs.replays
        settings, parallel, task_weights = self._settings, self.model.parallel, self._task_weights
        _seed_dropout(settings.seed, number, parallel.mesh.world.rank)
        parallel.step = number - 1  # exchange dropout goes by it, also after a resume

        with task_weights.gradients_for_sampling(number) if task_weights else nullcontext() as task_gradients:
            # Compute the gradients. Balancing from a sketch takes a second pass, with the weights that the first found.
            counted = self.passes.start(batches)
            for repeat, weights_T in enumerate(task_weights.passes(counted.tasks) if task_weights else [None]):
                if repeat:
                    self.router_losses.repeat()
                losses = self.passes.run(counted, weights_T)

            # Sum them over the ranks, and clip them.
            grad_norm = parallel.finish(settings.max_grad_norm)

            # The host first waits for a GPU when it reads the losses, so its other work comes before that.
            meanwhile()
            metrics = self.passes.metrics(losses, counted)
            metrics |= {"train/grad_norm": grad_norm.item(), "train/lr": learning_rate(settings, number)}

            # Update the weights, the routers' state and the tasks' shares, unless the step is not finite.
            if is_finite := math.isfinite(metrics["train/loss"]) and math.isfinite(metrics["train/grad_norm"]):
                for group in self.optimizer.param_groups:
                    group["lr"] = metrics["train/lr"]
                self.optimizer.step()
            else:
                metrics["train/skipped"] = 1
            self.optimizer.zero_grad()
            metrics |= self.router_losses.finish(update=is_finite)
            if task_weights:
                metrics |= task_weights.finish(metrics, task_gradients if is_finite else None)

        if self.passes.graphs.replays and not replays:
            self._say("Steps now replay CUDA graphs.")

        # Add what the monitor has seen to its evidence.
        if self._monitor:
            per_target_T = (task_weights.loss_weights() if task_weights else 1.0) / max(counted.num_targets, 1)
            metrics |= finish_or_give_up(self._monitor, self._say, example_weights=per_target_T)
        return metrics


def _seed_dropout(seed: int, step: int, rank: int) -> None:
    """Dropout depends on step and rank alone, so no generator state is saved and nothing between steps disturbs it."""
    seeds = np.random.SeedSequence([seed, step], spawn_key=[rank] if rank else [])
    torch.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))


class ForwardBackward:
    """Leaves the gradient of a step's loss in `.grad`, and shows it to the monitor. The loss is put together here.

    Every microbatch is normalised by the whole step's counts, so the division into microbatches changes nothing.
    """

    def __init__(
        self,
        model: LanguageModel,
        settings: TrainConfig,
        tasks: Sequence[str],
        monitor: Monitor | None = None,
        spare_bytes: float = 0,
    ) -> None:
        self._model, self._tasks, self._monitor = model, tasks, monitor
        self.router_losses = RouterLosses(model, settings)
        if settings.recompute:
            model.enable_recomputation()
        self.graphs = BodyGraphs(model, 0 if settings.recompute else spare_bytes)

    def __call__(self, batches: Sequence[Batch], auxiliary: bool = True) -> dict[str, float]:
        """Makes a step's one pass, and returns its metrics."""
        step = self.start(batches)
        return self.metrics(self.run(step, auxiliary=auxiliary), step)

    def start(self, batches: Sequence[Batch]) -> StepBatches:
        step = agree_on_step(batches, self._model)
        self.router_losses.start([microbatch.on_device for microbatch in step.microbatches])
        if not all(part.training for part in self._model.module.modules()):  # which is quicker than setting it
            self._model.module.train()
        return step

    def run(self, step: StepBatches, weights_T: Tensor | None = None, auxiliary: bool = True) -> TaskLosses:
        """`weights_T` multiply the tasks' losses. Without `auxiliary`, the routers' losses are left out."""
        model, losses = self._model, TaskLosses(len(self._tasks), self._model.device)
        is_measuring = self._monitor is not None and self._monitor.is_measuring
        body = hidden_states if is_measuring else self.graphs.body_for([batch.on_device for batch in step.microbatches])
        per_target_T = torch.ones(len(self._tasks), device=model.device) if weights_T is None else weights_T
        per_target_T = per_target_T / max(step.num_targets, 1)

        def loss_of(microbatch: Microbatch) -> Tensor:
            batch, task_N = microbatch.on_device, microbatch.on_device.task_ids.flatten()
            weight_N = None if weights_T is None else weights_T[task_N]
            hidden_NH, router_loss = self.router_losses.forward(batch, step.num_tokens, weight_N, body)
            record = partial(self._record_head, microbatch.scored)
            grad_NH = score_targets(model, hidden_NH, batch, losses, per_target_T[task_N], record)
            # The first term's value is of no interest: it only hands the head's gradient to the body, which is frozen
            # if `inspect` watches the head alone.
            return ((hidden_NH * grad_NH).sum() + (router_loss if auxiliary else 0)).requires_grad_()

        model.parallel.backward(loss_of, step.microbatches, self._record)
        return losses

    def _record(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        if self._monitor is None:
            return nullcontext()
        batch = microbatch.on_host
        packing = Packing(batch.position_ids, batch.sources)
        return self._monitor.record_text(batch.task_ids, batch.example_ids, microbatch.text(), packing)

    def _record_head(self, on_host: Batch, targets: slice) -> AbstractContextManager[None]:
        if self._monitor is None or not self._monitor.is_measuring:
            return nullcontext()
        is_target = on_host.labels != IGNORE
        return self._monitor.record(*(ids[is_target][None, targets] for ids in (on_host.task_ids, on_host.example_ids)))

    def metrics(self, losses: TaskLosses, step: StepBatches) -> dict[str, float]:
        by_task, num_targets = losses.read(self._model.parallel.sum), max(step.num_targets, 1)
        metrics = {"train/loss": sum(loss for loss, _ in by_task) / num_targets, "train/tokens": step.num_tokens}
        metrics["train/saved_share"] = 1 - step.num_computed / step.num_tokens if step.num_tokens else 0.0
        for name, (loss, targets) in zip(self._tasks, by_task, strict=True):
            metrics[f"train/target_share/{name}"] = targets / num_targets
            if targets:
                metrics[f"train/loss/{name}"] = loss / targets
        return metrics
