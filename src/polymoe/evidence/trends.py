"""How each eval score went over a run: its changes between any two evaluations, and the sentences on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from polymoe.evidence.changes import MIN_EXAMPLES, Change, ExampleScores
from polymoe.evidence.wording import count, figure, signed

# A smaller change of a loss is not worth a word, however clear it is: as a share of the loss, and in nats.
_MIN_SHARE, _MIN_NATS = 0.005, 0.005


@dataclass(frozen=True, eq=False)
class Trend:
    """One score of one task, at the evaluations that compare with its last."""

    task: str
    name: str  # "loss", "exact_match", or one of the user's metric
    values: Mapping[int, float]  # by step, the earliest first; NaN if it was not finite
    examples: Mapping[int, ExampleScores]  # at those of the steps at which the run kept them
    is_watched: bool = False

    @cached_property
    def first(self) -> int:
        return min(self.values)

    @cached_property
    def last(self) -> int:
        return max(self.values)

    @cached_property
    def best(self) -> int:
        """This is the step of the lowest value, so it suits a loss."""
        return min(self.values, key=lambda step: math.inf if math.isnan(self.values[step]) else self.values[step])

    @property
    def num_examples(self) -> int | None:
        return len(self.examples[self.last].values) if self.last in self.examples else None

    @property
    def has_too_few_examples(self) -> bool:
        return self.num_examples is not None and self.num_examples < MIN_EXAMPLES

    def since(self, step: int | None = None) -> Change:
        """Returns the change up to the last evaluation, by default from the first."""
        step = self.first if step is None else step
        change = Change(self.values[step], self.values[self.last])
        if step == self.last or not {step, self.last} <= self.examples.keys():
            return change
        paired = self.examples[step].change_to(self.examples[self.last])
        return change._replace(low=paired.low, high=paired.high)

    @property
    def has_turned(self) -> bool:
        """Whether a loss fell and then rose again, as far as an interval, where there is one, bears that out."""
        rise = self.since(self.best)
        return self.best != self.first and is_sizeable(rise) and (rise.is_clear or not rise.has_interval)

    def describe(self, step: int | None = None) -> str:
        """Gives the figures of `since`, as a phrase."""
        step, change = self.first if step is None else step, self.since(step)
        values = f"from {figure(change.before)} at step {step:,} to {figure(change.after)} at step {self.last:,}"
        if not change.has_interval:
            return f"{values} (no interval)"
        examples = count(self.num_examples or 0, "example")
        return f"{values} (95% interval of the change {interval(change)}, on {examples})"


def is_sizeable(change: Change) -> bool:
    return abs(change.difference) > max(_MIN_SHARE * abs(change.before), _MIN_NATS)


def interval(change: Change) -> str:
    """It has the decimals to show on which side of 0 each end lies."""
    if not change.has_interval:
        return "none"
    ends = change.low, change.high
    decimals = next((n for n in range(2, 6) if all(abs(end) >= 10**-n or not end for end in ends)), 6)
    decimals = max(decimals, 3 if change.high - change.low < 0.05 else 2)
    return " to ".join(signed(end, f".{decimals}f") for end in ends)
