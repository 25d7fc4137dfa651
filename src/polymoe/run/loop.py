"""The training loop: steps, with evaluation and checkpoints between them."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polymoe.config import Config
from polymoe.data import Mixture, Task, microbatches
from polymoe.errors import UserError
from polymoe.models.loading import frozen_fingerprint
from polymoe.monitor.history import History
from polymoe.monitor.watcher import finish_or_give_up
from polymoe.run.callbacks import Callback, RunState
from polymoe.run.evaluation import Scores, eval_metrics, evaluate_tasks
from polymoe.run.learner import Learner
from polymoe.run.optimizer import trainable
from polymoe.run.resume import data_fingerprints
from polymoe.run.saved_model import model_tensors, require_same_base
from polymoe.run.tensor_files import load_tensors, save_tensors
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint
from polymoe.store.folder import RunFolder

MAX_SKIPPED_IN_A_ROW = 10


class Loop:
    def __init__(
        self, config: Config, learner: Learner, tasks: Sequence[Task], folder: RunFolder, say: Callable[[str], None]
    ) -> None:
        assert learner.monitor is not None
        self._say = say
        self.config, self.learner, self.tasks, self.folder = config, learner, tasks, folder
        self.mixture = Mixture(tasks, seed=config.train.seed, tokens_per_step=config.train.tokens_per_step)
        self.state = RunState(config, learner.model.module, learner.optimizer, learner.monitor)
        self._before: Scores | None = None
        self._scores: Scores | None = None  # of the weights as they are now, if they have been evaluated
        self._skipped_in_a_row = 0

    def run(self, callbacks: Sequence[Callback]) -> None:
        config, state = self.config, self.state
        if self._before is None:
            metrics = self._evaluate()
            self._before = self._scores
            self._record(metrics, callbacks)
        while state.step < config.train.steps and not state.stopping:
            metrics = self._train_step(state.step + 1)
            state.step += 1
            if self._is_due(config.eval.every):
                metrics |= self._evaluate()
            self._record(metrics, callbacks)
            is_best = "eval/loss" in metrics and metrics["eval/loss"] < self._best_saved_loss()
            if is_best or state.stopping or self._is_due(config.checkpoint.every):
                self._save(metrics.get("eval/loss"), callbacks)
            self._check_progress(skipped="train/skipped" in metrics)

    def summary(self) -> dict[str, Any]:
        if self._scores is None:
            self._evaluate()
        assert self._before is not None
        assert self._scores is not None
        best = self.folder.checkpoints.best()
        return {
            "output": str(self.folder.path),
            "status": "finished" if self.state.step == self.config.train.steps else "stopped",
            "step": self.state.step,
            "best_step": best and best.step,
            "tasks": {
                name: {"before": self._before[name]["loss"], "after": score["loss"]}
                for name, score in self._scores.items()
            },
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        require_same_base(self.state.model, checkpoint)
        load_tensors(self._tensors(), checkpoint)
        saved = checkpoint.state
        self.mixture.load_state_dict(saved["mixture"])
        self.learner.routers.restore_shares(saved["expert_shares"])
        self.state.step, self._before, self._scores = checkpoint.step, saved["scores_before"], saved["scores"]
        self._restore_monitor(checkpoint)

    def _restore_monitor(self, checkpoint: Checkpoint) -> None:
        monitor = self.state.monitor
        monitor.history.step = checkpoint.step
        if MONITOR_FILE not in checkpoint.sizes:  # written before there was a monitor
            return
        history = History.load(checkpoint.path / MONITOR_FILE)
        if history.groups != monitor.history.groups:
            raise UserError(
                f"monitor.watch: {checkpoint.path} has evidence on other modules. Restore the setting to resume, and "
                "look at these with `polymoe inspect --checkpoint`."
            )
        monitor.adopt(history)

    def _train_step(self, step: int) -> dict[str, float]:
        settings, started = self.config.train, time.perf_counter()
        # Dropout depends on the step alone, so no generator state is saved and nothing between steps can disturb it.
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step]).generate_state(1, np.uint64)[0]))
        batches = microbatches(
            self.mixture.next_step(),
            seq_len=settings.seq_len,
            microbatch_tokens=settings.microbatch_tokens,
            pack=self.learner.model.can_pack,
        )
        metrics, self._scores = self.learner.step(step, batches), None
        num_targets = sum(batch.num_targets for batch in batches)
        metrics |= finish_or_give_up(self.state.monitor, self._say, example_weights=1 / max(num_targets, 1))
        metrics |= {f"train/epochs/{name}": epochs for name, epochs in self.mixture.epochs().items()}
        return metrics | {"train/tokens_per_second": metrics["train/tokens"] / (time.perf_counter() - started)}

    def _evaluate(self) -> dict[str, float]:
        self._scores = evaluate_tasks(self.learner.model, self.tasks, self.config.train)
        return eval_metrics(self._scores)

    def _best_saved_loss(self) -> float:
        best = self.folder.checkpoints.best()
        return math.inf if best is None or best.eval_loss is None else best.eval_loss

    def _is_due(self, every: int) -> bool:
        return self.state.step == self.config.train.steps or (every > 0 and self.state.step % every == 0)

    def _record(self, metrics: dict[str, float], callbacks: Sequence[Callback]) -> None:
        self.folder.metrics.append(self.state.step, metrics)
        for callback in callbacks:
            callback.on_step(self.state, dict(metrics))

    def _check_progress(self, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"train: the loss or its gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps in a row, up to "
                f"step {self.state.step}. None of them changed a weight. Start a new run with a lower train.lr."
            )

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = model_tensors(self.state.model)
        for name, weight in trainable(self.state.model).items():
            tensors |= {f"optimizer.{name}.{key}": value for key, value in self.state.optimizer.state[weight].items()}
        return tensors

    def _save(self, eval_loss: float | None, callbacks: Sequence[Callback]) -> None:
        state = {
            "mixture": self.mixture.state_dict(),
            "data": data_fingerprints(self.tasks),
            "frozen_weights": frozen_fingerprint(self.state.model),
            "expert_shares": self.learner.routers.saved_shares(),
            "moves_correction_bias": bool(self.config.train.correction_rate),
            "scores_before": self._before,
            "scores": self._scores,
        }

        def write(draft: Path) -> None:
            save_tensors(self._tensors(), draft)
            self.state.monitor.history.save(draft / MONITOR_FILE)

        self.folder.metrics.sync()  # a checkpoint must never be ahead of the history
        path = self.folder.checkpoints.add(self.state.step, eval_loss, state, write)
        self.folder.checkpoints.prune(self.config.checkpoint.keep)
        for callback in callbacks:
            callback.on_checkpoint(self.state, path)
