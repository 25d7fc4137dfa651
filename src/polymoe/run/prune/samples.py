"""Draws the training examples on which experts are scored, and other ones on which the candidates are checked."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from polymoe.data import Sample, Task, TokenStore
from polymoe.errors import UserError

# The check gets this share of what scoring reads, and at most this share of a task's examples.
_CHECKED = 1 / 4


class Samples(NamedTuple):
    """Each has a list for every trained task."""

    scored: list[list[Sample]]
    checked: list[list[Sample]]


def draw_samples(tasks: Sequence[Task], tokens: int, seed: int) -> Samples:
    """The tasks share the tokens evenly. Scored, checked and evaluated examples are kept apart, across all tasks."""
    trained, random = [task for task in tasks if not task.is_watched], np.random.default_rng(seed)
    evaluated, budget = np.concatenate([_keys(task.eval) for task in tasks]), tokens / len(trained)
    orders, checked, taken = [], [], []
    for number, task in enumerate(trained):
        order = random.permutation(len(task.train))
        # An eval file may repeat all the training data.
        orders.append(free if len(free := _apart(task.train, order, evaluated)) > 1 else order)
        drawn = _within(number, task.train, orders[-1], _CHECKED * budget)
        checked.append(list(islice(drawn, max(int(_CHECKED * len(orders[-1])), 1))))
        taken.append(_keys(task.train)[[sample.example_id for sample in checked[-1]]])
    scored = []
    for number, (task, order) in enumerate(zip(trained, orders, strict=True)):
        if not len(free := _apart(task.train, order, np.concatenate(taken))):
            raise UserError(
                f"tasks.{task.name}.train: has too few different records to score experts on some and check the "
                "choice on others. Give it more."
            )
        scored.append(list(_within(number, task.train, free, budget)))
    return Samples(scored, checked)


def token_weights(samples: Sequence[Sample]) -> dict[int, np.ndarray]:
    """Returns each example's, by its id. The examples that begin alike share those tokens' weight, so a system prompt
    counts once, however they are packed."""
    nodes: dict[tuple[int, int], int] = {}
    paths = {}
    for sample in samples:
        path = [-1]
        for token in sample.example.tokens.tolist():
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths[sample.example_id] = np.array(path[1:])
    visits = np.bincount(np.concatenate(list(paths.values())))
    return {example_id: 1 / visits[path] for example_id, path in paths.items()}


def _keys(store: TokenStore) -> np.ndarray:
    return np.stack([store.row_prompts[store.kept_rows], store.row_groups[store.kept_rows]], axis=1)


def _apart(store: TokenStore, order: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Keeps the examples with other prompts and records. A task with one prompt for all goes by records."""
    has_prompt, has_record = np.isin(_keys(store)[order], others).T
    return free if len(free := order[~has_prompt & ~has_record]) else order[~has_record]


def _within(task: int, store: TokenStore, order: np.ndarray, budget: float) -> Iterator[Sample]:
    """The leading tokens that an example shares with the one before are free. The last may exceed the budget."""
    before = np.empty(0, np.int64)
    for example_id in map(int, order):
        yield Sample(task, example_id, example := store[example_id])
        length = min(len(before), len(example))
        budget -= max(len(example) - np.cumprod(before[:length] == example.tokens[:length]).sum(), 1)
        if budget <= 0:
            return
        before = example.tokens
