"""Which examples make up each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymoe.data.tasks import Task
from polymoe.data.token_store import Example
from polymoe.errors import UserError

_STATE_VERSION = 1
_BLOCK_DRAWS = 1024


@dataclass(frozen=True)
class Sample:
    """`example_id` is the example's index in the store that it came from."""

    task: int
    example_id: int
    example: Example


class Mixture:
    """An endless stream of training examples: a task is drawn by weight, then its next example in a shuffled epoch.

    Every draw is a function of the seed and a counter, so the counts of examples taken are the whole state.
    """

    def __init__(self, tasks: Sequence[Task], *, seed: int, tokens_per_step: int) -> None:
        if empty := [task.name for task in tasks if not len(task.train)]:
            raise ValueError(f"cannot mix tasks that have no training examples: {empty}")
        self._tasks, self._seed, self._tokens_per_step = list(tasks), seed, tokens_per_step
        self.reweigh([task.weight for task in tasks])
        self._taken = [0] * len(tasks)
        self._orders = [(-1, np.empty(0, int))] * len(tasks)

    def reweigh(self, weights: Sequence[float]) -> None:
        """For the draws from here on. Whoever changes them also saves them."""
        cumulative = np.cumsum(np.array(weights, float) / max(weights))
        self._thresholds = cumulative[:-1] / cumulative[-1]
        self._block = (-1, np.empty(0, int))

    def next_step(self) -> list[Sample]:
        """Examples until the next would exceed `tokens_per_step`, and at least one."""
        samples: list[Sample] = []
        draws, room = sum(self._taken), self._tokens_per_step
        while True:
            task = self._task_at(draws + len(samples))
            example_id = self._next_example_id(task)
            store = self._tasks[task].train
            room -= int(store.lengths[example_id])
            if samples and room < 0:
                return samples
            samples.append(Sample(task, example_id, store[example_id]))
            self._taken[task] += 1

    def epochs(self) -> dict[str, float]:
        return {task.name: taken / len(task.train) for task, taken in zip(self._tasks, self._taken, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        taken = {task.name: taken for task, taken in zip(self._tasks, self._taken, strict=True)}
        return {"version": _STATE_VERSION, "taken": taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise UserError(f"the saved data position has version {state.get('version')}. Upgrade polymoe to resume.")
        names = [task.name for task in self._tasks]
        if set(state["taken"]) != set(names):
            raise UserError(f"tasks: found {names}, but the run was saved with {list(state['taken'])}. Restore those.")
        self._taken = [int(state["taken"][name]) for name in names]

    def _task_at(self, draw: int) -> int:
        block, offset = divmod(draw, _BLOCK_DRAWS)
        if self._block[0] != block:
            uniform = (self._random_bits(_BLOCK_DRAWS, stream=(0, block)) >> np.uint64(11)) / 2.0**53
            self._block = block, np.searchsorted(self._thresholds, uniform, side="right")
        return int(self._block[1][offset])

    def _next_example_id(self, task: int) -> int:
        size = len(self._tasks[task].train)
        epoch, offset = divmod(self._taken[task], size)
        if self._orders[task][0] != epoch:
            self._orders[task] = epoch, np.argsort(self._random_bits(size, stream=(1 + task, epoch)), kind="stable")
        return int(self._orders[task][1][offset])

    def _random_bits(self, count: int, stream: tuple[int, int]) -> np.ndarray:
        # NumPy keeps raw bits the same across versions, which it does not promise for `permutation` or `choice`.
        return np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=stream)).random_raw(count)
