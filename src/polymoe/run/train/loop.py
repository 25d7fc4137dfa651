"""The training loop: steps, with evaluation and checkpoints between them. Every rank runs it."""

import math
import time
from collections import deque
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from polymoe.errors import UserError
from polymoe.evidence.evaluations import add_evaluation, rewind_evaluations
from polymoe.evidence.history import History
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.monitor import Monitor
from polymoe.run.checkpoint.provenance import changed_sides
from polymoe.run.checkpoint.save import Saver
from polymoe.run.checkpoint.saved_model import optimizer_tensors, placed_tensors
from polymoe.run.checkpoint.tensor_files import load_tensors
from polymoe.run.evaluate.tasks import RunScores, eval_metrics
from polymoe.run.output.callbacks import Callbacks, RunState
from polymoe.run.session import Session
from polymoe.run.train.batches import StepLoader
from polymoe.run.train.plan import TrainingPlan
from polymoe.run.train.step import Trainer
from polymoe.run.train.task_weights import TaskWeights
from polymoe.store.checkpoints import MONITOR_FILE, Checkpoint
from polymoe.store.folder import RunFolder

MAX_SKIPPED_IN_A_ROW = 10


class TrainingLoop:
    """Stands before its first step, or after the step of the checkpoint that it is given."""

    def __init__(
        self,
        session: Session,
        plan: TrainingPlan,
        model: LanguageModel,
        monitor: Monitor,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        spare_bytes: float,
    ) -> None:
        config = self._config = plan.config
        self._session, self._plan, self._folder, self._world = session, plan, folder, session.world
        self.task_weights = TaskWeights(config, plan.method, monitor)
        say = session.console.print
        self.trainer = Trainer(model, config.train, monitor.tasks, monitor, self.task_weights, say, spare_bytes)
        self.state = RunState(config, model.module, self.trainer.optimizer, monitor, rank=self._world.rank)
        self._loader, self._scores = StepLoader(plan.trained, model, config.train), RunScores()
        # Each part has keys of its own in a checkpoint's state, and is given the whole of that state back.
        self._parts: list[Stateful] = [self._loader, self.task_weights, self.trainer.router_losses, self._scores]
        # The steps that the run may go back to: those of the latest checkpoints, and of the one being written.
        self._resumable = deque([checkpoint.step] if checkpoint else [], maxlen=config.checkpoint.keep + 1)
        if checkpoint is not None:
            self._restore(checkpoint)

    def run(self, saver: Saver, callbacks: Callbacks) -> None:
        config, state = self._config, self.state

        def collect_checkpoint(wait: bool) -> None:
            if (path := saver.collect(wait)) is not None:
                callbacks.notify(lambda callback: callback.on_checkpoint(state, path))

        last_scored = state.step - (self._scores.current is None)
        self._session.on_first_rank("rewinding the scores", partial(rewind_evaluations, self._folder, last_scored))
        if self._scores.first is None:
            self._record(self._evaluate(), callbacks)
            if self.task_weights.is_done:
                raise UserError("tasks: each is at its target already, so there is nothing to train. Set harder ones.")
        awaits_saves = any(self._world.gather(callbacks.hear_of_checkpoints, "the other ranks to start"))
        best_loss, stopping, skipped = self._best_saved_loss(), self._agree_on_stopping(), 0
        while not self._is_finished() and not stopping:
            metrics = self._step()
            if self._is_due(config.eval.every):
                metrics |= self._evaluate()
            self._record(metrics, callbacks)

            if is_best := metrics.get("eval/loss", math.inf) < best_loss:
                best_loss = metrics["eval/loss"]
            is_due = is_best or self._is_due(config.checkpoint.every)
            collect_checkpoint(wait=is_due)
            if (stopping := self._agree_on_stopping()) or is_due:
                collect_checkpoint(wait=True)
                self._save(saver, metrics.get("eval/loss"))
                if awaits_saves:
                    collect_checkpoint(wait=True)
                    stopping = self._agree_on_stopping()

            if (skipped := skipped + 1 if "train/skipped" in metrics else 0) == MAX_SKIPPED_IN_A_ROW:
                raise UserError(
                    f"train: the loss or its gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps in a row, up to "
                    f"step {state.step}. None of them changed a weight. Start a new run with a lower train.lr."
                )
        collect_checkpoint(wait=True)

    def summary(self) -> dict[str, Any]:
        if self._scores.current is None:
            self._evaluate()
        best = self._best_checkpoint()
        return {
            "output": str(self._folder.path),
            "status": "finished" if self._is_finished() else "stopped",
            "step": self.state.step,
            "best_step": best and best.step,
            "tasks": self._scores.before_and_after(self._config.trained_tasks),
        }

    def _step(self) -> dict[str, float]:
        started, number = time.perf_counter(), self.state.step + 1
        salt, next_salt = self._salt(0), self._salt(1)
        batches = self._loader.next_step(self.task_weights.shares(), salt)
        self._scores.outdate()
        metrics = self.trainer.step(number, batches, meanwhile=lambda: self._loader.prefetch(next_salt))
        self.state.step += 1
        metrics |= {f"train/epochs/{name}": epochs for name, epochs in self._loader.mixture.epochs().items()}
        metrics["train/tokens_per_second"] = metrics["train/tokens"] / (time.perf_counter() - started)
        if (device := self.trainer.model.device).type == "cuda":
            peak = torch.tensor(torch.cuda.max_memory_allocated(device), device="cpu")
            metrics["train/peak_gpu_gib"] = self._world.max(peak, "the other ranks to finish the step").item() / 2**30
        return metrics

    def _salt(self, ahead: int) -> int | None:
        """Returns what decides the halves of the coming step or a later one, if its gradients will be split by them."""
        monitor = self.state.monitor
        is_balanced = self.task_weights.needs_gradients(self.state.step + 1 + ahead)
        return monitor.salt_of_halves(ahead) if is_balanced or monitor.is_due(ahead) else None

    def _evaluate(self) -> dict[str, float]:
        folder, step, model = self._folder, self.state.step, self.trainer.model
        scores, examples = self._plan.evaluator.evaluate(model, self._config.train, folder.predictions(step))
        self._session.on_first_rank(
            "saving the scores", partial(add_evaluation, folder, step, examples, self._resumable)
        )
        self._scores.add(scores)
        return eval_metrics(scores, self._config.trained_tasks)

    def _record(self, metrics: dict[str, float], callbacks: Callbacks) -> None:
        if self._world.rank == 0:
            self._folder.metrics.append(self.state.step, metrics)
        callbacks.notify(lambda callback: callback.on_step(self.state, dict(metrics)))
        for sentence in self.task_weights.observe(metrics):
            self._session.console.print(f"step {self.state.step}/{self._config.train.last_step}  {sentence}")

    def _save(self, saver: Saver, eval_loss: float | None) -> None:
        state = {key: value for part in self._parts for key, value in part.state_dict().items()}
        if self._world.rank == 0:
            self._folder.metrics.sync()  # a checkpoint must never be ahead of the history
        tensors = placed_tensors(self.trainer.model) | optimizer_tensors(self.trainer.model, self.trainer.optimizer)
        saver.start(self.state.step, eval_loss, state, tensors, self.state.monitor.history)
        self._resumable.append(self.state.step)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """The model's weights are already the checkpoint's."""
        with self._session.together("loading the checkpoint"):
            load_tensors(optimizer_tensors(self.trainer.model, self.trainer.optimizer), checkpoint)
        for part in self._parts:
            part.load_state_dict(checkpoint.state)
        self.state.step = checkpoint.step
        if not self._is_finished():
            self._scores.forget(self._with_other_eval_data(checkpoint))
        history = History.load(checkpoint.path / MONITOR_FILE)
        if history.groups != self.state.monitor.history.groups:
            raise UserError(
                f"monitor.watch: {checkpoint.path} has evidence on other modules. Restore the setting to resume, and "
                "look at these with `polymoe inspect --checkpoint`."
            )
        self.state.monitor.adopt(history)

    def _with_other_eval_data(self, checkpoint: Checkpoint) -> list[str]:
        """Names the tasks whose eval examples a newer polymoe has corrected since the checkpoint."""
        return [task.name for task in self._plan.tasks if "eval" in changed_sides(checkpoint, task)]

    def _agree_on_stopping(self) -> bool:
        """Callers go by the result, since a signal may set `state.stopping` on one rank at any time."""
        asked = torch.tensor(int(self.state.stopping), device="cpu")
        if stopping := bool(self._world.max(asked, "the other ranks to finish the step").item()):
            self.state.stop()
        return stopping

    def _best_checkpoint(self) -> Checkpoint | None:
        return self._session.on_first_rank("finding the best checkpoint", self._folder.checkpoints.best)

    def _best_saved_loss(self) -> float:
        best = self._best_checkpoint()
        return (
            math.inf if best is None or best.eval_loss is None or self._with_other_eval_data(best) else best.eval_loss
        )

    def _is_finished(self) -> bool:
        return self.state.step >= self._config.train.last_step or self.task_weights.is_done

    def _is_due(self, every: int) -> bool:
        return self._is_finished() or (every > 0 and self.state.step % every == 0)
