"""Which examples make up each step."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polymoe.data.tasks import Task
from polymoe.data.token_store import Example
from polymoe.errors import UserError

_STATE_VERSION = 1
_BLOCK_DRAWS = 1024
MAX_REPEATS = 10_000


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
            example_id = int(self._example_ids(task, self._taken[task], self._taken[task] + 1)[0])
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

    def _example_ids(self, task: int, start: int, stop: int) -> np.ndarray:
        """Returns a span of the task's endless order, which is one shuffle after another."""
        size, parts = len(self._tasks[task].train), [np.empty(0, int)]
        for shuffle in range(start // size, -(-stop // size)):
            if self._orders[task][0] != shuffle:
                bits = self._random_bits(size, stream=(1 + task, shuffle))
                self._orders[task] = shuffle, np.argsort(bits, kind="stable")
            parts.append(self._orders[task][1][max(start - shuffle * size, 0) : stop - shuffle * size])
        return np.concatenate(parts)

    def _random_bits(self, count: int, stream: tuple[int, int]) -> np.ndarray:
        # NumPy keeps raw bits the same across versions, which it does not promise for `permutation` or `choice`.
        return np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=stream)).random_raw(count)


class _Epoch(NamedTuple):
    first: int  # the number of its first example, counted through the run
    tasks: np.ndarray
    example_ids: np.ndarray
    tokens_before: np.ndarray  # each example, and the epoch's end


class EpochMixture(Mixture):
    """A finite stream, in which every example comes `epochs` times its task's weight.

    Each task's examples are spread evenly over an epoch, and no step reaches from one epoch into the next. So the
    stream of fewer epochs is the start of the stream of more, and a run can be made longer.
    """

    def __init__(self, tasks: Sequence[Task], *, seed: int, tokens_per_step: int, epochs: float) -> None:
        super().__init__(tasks, seed=seed, tokens_per_step=tokens_per_step)
        self._per_epoch = [task.weight * len(task.train) for task in tasks]
        for task, per_epoch in zip(tasks, self._per_epoch, strict=True):
            found = f"train.epochs: found {epochs:g}, and tasks.{task.name} has the weight {task.weight:g}"
            if max(epochs, 1) * task.weight > MAX_REPEATS:  # an epoch is arranged whole
                limit = f"An example is seen at most {MAX_REPEATS:,} times in a run or an epoch"
                raise UserError(f"{found}. {limit}, so lower {'one of them' if epochs > 1 else 'the weight'}.")
            if epochs * per_epoch <= 0.5:
                raise UserError(f"{found}, so none of its {len(task.train):,} examples would be seen. Raise one.")
        self._last_epoch, self._end = math.ceil(epochs), sum(self._taken_after(epochs))
        self._epoch = self._arrange(0)

    def next_step(self) -> list[Sample]:
        """After the last example, it is empty."""
        samples = []
        for place in self._step_from(sum(self._taken)):
            task, example_id = int(self._epoch.tasks[place]), int(self._epoch.example_ids[place])
            samples.append(Sample(task, example_id, self._tasks[task].train[example_id]))
            self._taken[task] += 1
        return samples

    def steps_left(self) -> int:
        steps, position = 0, sum(self._taken)
        while step := self._step_from(position):
            steps, position = steps + 1, position + len(step)
        return steps

    def _step_from(self, position: int) -> range:
        """Returns places in `_epoch`, which this moves to the position."""
        if position >= self._end:
            return range(0)
        if not 0 <= position - self._epoch.first < len(self._epoch.tasks):
            ends = range(1, self._last_epoch + 1)
            self._epoch = self._arrange(bisect_right(ends, position, key=lambda end: sum(self._taken_after(end))))
        start, before = position - self._epoch.first, self._epoch.tokens_before
        stop = int(np.searchsorted(before, before[start] + self._tokens_per_step, side="right")) - 1
        return range(start, min(max(stop, start + 1), self._end - self._epoch.first))

    def _taken_after(self, epochs: float) -> list[int]:
        return [math.ceil(epochs * per_epoch - 0.5) for per_epoch in self._per_epoch]

    def _arrange(self, epoch: int) -> _Epoch:
        spans = list(zip(self._taken_after(epoch), self._taken_after(epoch + 1), strict=True))
        ids = [self._example_ids(task, *span) for task, span in enumerate(spans)]
        times = [(np.arange(*span) + 0.5) / per_epoch for span, per_epoch in zip(spans, self._per_epoch, strict=True)]
        lengths = [task.train.lengths[own] for task, own in zip(self._tasks, ids, strict=True)]
        order = np.argsort(np.concatenate(times), kind="stable")
        return _Epoch(
            sum(start for start, _ in spans),
            np.repeat(np.arange(len(ids)), list(map(len, ids)))[order],
            np.concatenate(ids)[order],
            np.concatenate([[0], np.concatenate(lengths)[order].cumsum(dtype=np.int64)]),
        )
