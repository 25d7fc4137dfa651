"""The training loop: steps, with evaluation and checkpoints between them. Every rank runs it."""

import ctypes
import math
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from polymoe.data import Mixture
from polymoe.errors import UserError
from polymoe.evidence.history import History
from polymoe.monitor.monitor import finish_or_give_up
from polymoe.ranks.failures import failing_together
from polymoe.run.checkpoint.save import Saver, open_saver
from polymoe.run.checkpoint.saved_model import optimizer_tensors, placed_tensors
from polymoe.run.checkpoint.task_data import changed_sides
from polymoe.run.checkpoint.tensor_files import load_tensors
from polymoe.run.evaluate.tasks import Scores, before_and_after, eval_metrics, evaluate_tasks
from polymoe.run.output.callbacks import Callback, RunState
from polymoe.run.train.batches import Feed
from polymoe.run.train.monitoring import balanced_scope
from polymoe.run.train.optimizer import warmup_steps
from polymoe.run.train.plan import Plan
from polymoe.run.train.step import Learner
from polymoe.run.train.task_weights import Balancing
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint
from polymoe.store.folder import RunFolder

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the kernel, and the next step faults them in again page by page.
    On a CPU that is a tenth of the step or more. Other C libraries are left alone."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB)
    try:
        yield
    finally:
        # The settings cannot be read. These are where glibc's own settle in a process that frees large blocks.
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.malloc_trim(0)


MAX_SKIPPED_IN_A_ROW = 10

# Applies a function to every callback.
Notify = Callable[[Callable[[Callback], None]], None]


class Loop:
    def __init__(self, plan: Plan, learner: Learner, folder: RunFolder, say: Callable[[str], None]) -> None:
        assert learner.monitor is not None
        config, tasks = plan.config, plan.tasks
        self._exam, self._say, self._world = plan.exam, say, learner.model.parallel.mesh.world
        self.config, self.learner, self.tasks, self.folder = config, learner, tasks, folder
        self._is_bf16 = plan.placement.bf16
        self.mixture = Mixture(tasks, seed=config.train.seed, tokens_per_step=config.train.tokens_per_step)
        self._feed = Feed(self.mixture, learner.model, config.train)
        self._balancing = Balancing(config, plan.method, learner.monitor)
        learner.balancer = None if config.balance.method == "sum" else self._balancing.balancer
        self.state = RunState(config, learner.model.module, learner.optimizer, learner.monitor, rank=self._world.rank)
        self._before: Scores | None = None
        self._scores: Scores | None = None  # of the weights as they are now, if they have been evaluated
        self._skipped_in_a_row = 0
        # For each checkpoint. Rank 0 has them once the run folder is prepared.
        self.settings: dict[str, Any] | None = None
        self.digests: dict[str, Any] = {}  # of the base and the data

    def run(self, notify: Notify, await_saves: bool) -> None:
        config, state = self.config, self.state
        if self._before is None:
            metrics = self._evaluate()
            self._before = self._scores
            self._record(metrics, notify)
            if self._balancing.is_done:
                raise UserError("tasks: each is at its target already, so there is nothing to train. Set harder ones.")
        best_loss, stopping = self._best_saved_loss(), self._agree_on_stopping()
        timeout = timedelta(seconds=config.parallel.timeout)
        with open_saver(self.folder.checkpoints, config.checkpoint.keep, timeout, self.settings) as saver:
            while not self._is_finished() and not stopping:
                metrics = self._train_step(state.step + 1)
                state.step += 1
                if self._is_due(config.eval.every):
                    metrics |= self._evaluate()
                self._record(metrics, notify)
                if is_best := metrics.get("eval/loss", math.inf) < best_loss:
                    best_loss = metrics["eval/loss"]
                is_due = is_best or self._is_due(config.checkpoint.every)
                self._announce(saver, notify, wait=is_due)
                if (stopping := self._agree_on_stopping()) or is_due:
                    self._save(saver, metrics.get("eval/loss"), notify)
                    if await_saves:
                        self._announce(saver, notify, wait=True)
                        stopping = self._agree_on_stopping()
                self._check_progress(skipped="train/skipped" in metrics)
            self._announce(saver, notify, wait=True)

    def came_to(self) -> dict[str, Any]:
        """The settings in effect, of those that may be null or `auto` in a config."""
        config, routers, model, lora = self.config, self.learner.routers, self.learner.model, self.config.model.lora
        mode = "exact" if self.state.monitor.exact else "sketch"
        is_balanced = balanced_scope(config.balance, self._balancing.balancer.method.uses_gradients) is not None
        return {
            "model": {"lora": {"alpha": float(lora.alpha or lora.rank)}} if lora else {},
            "train": {
                "warmup_steps": warmup_steps(config.train),
                "balance_coefficient": routers.coefficient,
                "correction_rate": routers.correction_rate,
                "precision": "bf16" if self._is_bf16 else "fp32",
                "device": model.device.type,
            },
            "balance": ({"mode": mode} if is_balanced else {}) | {"sampling": {"floor": self._balancing.floor}},
            "monitor": {"mode": mode} if config.monitor.every and not is_balanced else {},
        }

    def summary(self) -> dict[str, Any]:
        if self._scores is None:
            self._evaluate()
        assert self._before is not None
        assert self._scores is not None
        best = self._best_checkpoint()
        return {
            "output": str(self.folder.path),
            "status": "finished" if self._is_finished() else "stopped",
            "step": self.state.step,
            "best_step": best and best.step,
            "tasks": {name: before_and_after(self._before[name], score) for name, score in self._scores.items()},
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the model's weights, which `SavedModel` loads."""
        with failing_together(self._world, "loading the checkpoint"):
            load_tensors(optimizer_tensors(self.learner.model, self.state.optimizer), checkpoint)
        saved = checkpoint.state
        self.mixture.load_state_dict(saved["mixture"])
        if "balance" in saved:  # else it was written before there was anything but the sum
            self._balancing.load_state_dict(saved["balance"])
        self.learner.routers.load_state_dict(saved)
        self.state.step, self._before, self._scores = checkpoint.step, saved["scores_before"], saved["scores"]
        changed = [task.name for task in self.tasks if "eval" in changed_sides(checkpoint, task)]
        if changed and not self._is_finished():
            self._before, self._scores = saved["scores_before"] | {name: {"loss": None} for name in changed}, None
        self._restore_monitor(checkpoint)

    def _restore_monitor(self, checkpoint: Checkpoint) -> None:
        monitor = self.state.monitor
        history = History.load(checkpoint.path / MONITOR_FILE)
        if history.groups != monitor.history.groups:
            raise UserError(
                f"monitor.watch: {checkpoint.path} has evidence on other modules. Restore the setting to resume, and "
                "look at these with `polymoe inspect --checkpoint`."
            )
        monitor.adopt(history)

    def _train_step(self, step: int) -> dict[str, float]:
        settings, started = self.config.train, time.perf_counter()
        # Dropout depends on step and rank alone, so no generator state is saved and nothing between steps disturbs it.
        seeds = np.random.SeedSequence([settings.seed, step], spawn_key=[self._world.rank] if self._world.rank else [])
        torch.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        self._feed.reweigh(self._balancing.shares())
        batches, num_targets, _ = self._feed.take()
        with self._balancing.gradients_for_sampling(step) as gradients:
            metrics, self._scores = self.learner.step(step, batches, meanwhile=self._feed.prefetch), None
            metrics |= self._balancing.after_step(metrics, gradients)
        example_weights = self._balancing.loss_weights() / max(num_targets, 1)
        metrics |= finish_or_give_up(self.state.monitor, self._say, example_weights=example_weights)
        metrics |= {f"train/epochs/{name}": epochs for name, epochs in self.mixture.epochs().items()}
        return metrics | {"train/tokens_per_second": metrics["train/tokens"] / (time.perf_counter() - started)}

    def _evaluate(self) -> dict[str, float]:
        predictions = self.folder.predictions(self.state.step)
        self._scores = evaluate_tasks(self.learner.model, self.tasks, self.config.train, self._exam, predictions)
        return eval_metrics(self._scores)

    def _agree_on_stopping(self) -> bool:
        """Go by the result: a signal may set `state.stopping` on one rank at any time."""
        asked = torch.tensor(int(self.state.stopping), device="cpu")
        if stopping := bool(self._world.max(asked, "the other ranks to finish the step").item()):
            self.state.stop()
        return stopping

    def _best_checkpoint(self) -> Checkpoint | None:
        best = None if self._world.rank else self.folder.checkpoints.best()
        return self._world.broadcast(best, "rank 0 to find the best checkpoint")

    def _best_saved_loss(self) -> float:
        best = self._best_checkpoint()
        if best is None or best.eval_loss is None or any("eval" in changed_sides(best, task) for task in self.tasks):
            return math.inf
        return best.eval_loss

    def _is_finished(self) -> bool:
        return self.state.step >= self.config.train.steps or self._balancing.is_done

    def _is_due(self, every: int) -> bool:
        return self._is_finished() or (every > 0 and self.state.step % every == 0)

    def _record(self, metrics: dict[str, float], notify: Notify) -> None:
        if self._world.rank == 0:
            self.folder.metrics.append(self.state.step, metrics)
        notify(lambda callback: callback.on_step(self.state, dict(metrics)))
        for sentence in self._balancing.observe(metrics):
            self._say(f"step {self.state.step}/{self.config.train.steps}  {sentence}")

    def _check_progress(self, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"train: the loss or its gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps in a row, up to "
                f"step {self.state.step}. None of them changed a weight. Start a new run with a lower train.lr."
            )

    def _announce(self, saver: Saver, notify: Notify, wait: bool) -> None:
        if (path := saver.collect(wait)) is not None:
            notify(lambda callback: callback.on_checkpoint(self.state, path))

    def _save(self, saver: Saver, eval_loss: float | None, notify: Notify) -> None:
        self._announce(saver, notify, wait=True)
        state = {
            "mixture": self.mixture.state_dict(),
            "balance": self._balancing.state_dict(),
            **self.digests,
            "frozen_weights": self.learner.model.fingerprint,
            **self.learner.routers.state_dict(),
            "moves_correction_bias": bool(self.config.train.correction_rate),
            "scores_before": self._before,
            "scores": self._scores,
        }
        if self._world.rank == 0:
            self.folder.metrics.sync()  # a checkpoint must never be ahead of the history
        model = self.learner.model
        tensors = placed_tensors(model) | optimizer_tensors(model, self.state.optimizer)
        saver.start(self.state.step, eval_loss, state, tensors, self.state.monitor.history)
