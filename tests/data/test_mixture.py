import json
from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe.config import TaskConfig
from polymoe.data import EpochMixture, Mixture, prepare_tasks
from polymoe.errors import UserError
from tests.helpers.texts import TOKENIZER, marked


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("mixture"), {}
    for name, count, weight in [("a", 12, 1), ("b", 5, 3)]:
        (folder / f"{name}.txt").write_text("\n\n".join(name * length for length in range(1, count + 1)))
        config[name] = TaskConfig(train=folder / f"{name}.txt", weight=weight, holdout=0)
    return prepare_tasks(config, TOKENIZER, seq_len=16, cache=folder)


def ids(mixture, steps):
    return [[(sample.task, sample.example_id) for sample in mixture.next_step()] for _ in range(steps)]


def stream(tasks, seed, count):
    return [step[0] for step in ids(Mixture(tasks, seed=seed, tokens_per_step=1), count)]


def test_tasks_are_drawn_by_weight(tasks):
    assert Counter(task for task, _ in stream(tasks, 0, 4000))[1] / 4000 == pytest.approx(0.75, abs=0.02)


def test_each_epoch_is_a_fresh_permutation(tasks):
    mixture = Mixture(tasks[:1], seed=0, tokens_per_step=1)
    epochs = [tuple(step[0][1] for step in ids(mixture, 12)) for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len(set(epochs)) == 3
    ids(mixture, 3)
    assert mixture.epochs() == {"a": 3.25}


def test_the_seed_alone_decides_the_stream(tasks):
    assert stream(tasks, 1, 50) == stream(tasks, 1, 50) != stream(tasks, 2, 50)


@given(st.integers(0, 2**63 - 1), st.integers(1, 60))
def test_steps_cut_one_stream_as_late_as_the_budget_allows(tasks, seed, budget):
    mixture = Mixture(tasks, seed=seed, tokens_per_step=budget)
    steps = [mixture.next_step() for _ in range(6)]
    samples = [sample for step in steps for sample in step]
    assert [(sample.task, sample.example_id) for sample in samples] == stream(tasks, seed, len(samples))
    assert marked(s.example for s in samples) == marked(tasks[s.task].train[s.example_id] for s in samples)
    for step, following in pairwise(steps):
        tokens = sum(len(sample.example) for sample in step)
        assert tokens <= budget or len(step) == 1
        assert tokens + len(following[0].example) > budget


@pytest.mark.parametrize(("task_count", "budget"), [(1, 1), (2, 30), (2, 300)])
def test_resume_at_any_step_continues_the_stream(tasks, task_count, budget):
    """With one example a step, the stops fall inside epoch 2 and on both its edges."""
    expected = ids(Mixture(tasks[:task_count], seed=3, tokens_per_step=budget), 34)
    running = Mixture(tasks[:task_count], seed=3, tokens_per_step=budget)
    for stop in range(30):
        resumed = Mixture(tasks[:task_count], seed=3, tokens_per_step=budget)
        resumed.load_state_dict(json.loads(json.dumps(running.state_dict())))
        assert resumed.epochs() == running.epochs()
        assert ids(resumed, 4) == expected[stop : stop + 4]
        running.next_step()


def test_resume_does_not_replay_the_steps_taken(tasks):
    mixture = Mixture(tasks[:1], seed=0, tokens_per_step=1)
    mixture.load_state_dict({"version": 1, "taken": {"a": 12 * 10**12}})
    assert sorted(step[0][1] for step in ids(mixture, 12)) == list(range(12))


def test_a_foreign_state_is_refused(tasks):
    mixture = Mixture(tasks, seed=0, tokens_per_step=1)
    with pytest.raises(UserError, match=r"saved with \['a'\]"):
        mixture.load_state_dict({"version": 1, "taken": {"a": 1}})
    with pytest.raises(UserError, match="version 2"):
        mixture.load_state_dict({"version": 2})


def whole_run(tasks, state=None, **settings):
    mixture = EpochMixture(tasks, **settings)
    if state is not None:
        mixture.load_state_dict(state)
    steps = ids(mixture, mixture.steps_left())
    assert all(steps)
    assert mixture.next_step() == []
    return steps, mixture.state_dict()


@given(st.integers(0, 99), st.integers(1, 120), st.integers(1, 3), st.integers(1, 3))
def test_each_epoch_has_every_example_as_often_as_its_task_weighs(tasks, seed, budget, epochs, weight):
    tasks = [tasks[0], replace(tasks[1], weight=weight)]
    steps, _ = whole_run(tasks, seed=seed, tokens_per_step=budget, epochs=epochs)
    one_epoch = Counter({(0, id_): 1 for id_ in range(12)} | {(1, id_): weight for id_ in range(5)})
    seen, finished = Counter(), 0
    for step, following in pairwise([*steps, None]):
        tokens = sum(len(tasks[task].train[id_]) for task, id_ in step)
        assert tokens <= budget or len(step) == 1
        seen.update(step)
        if seen.total() >= one_epoch.total():
            assert seen == one_epoch
            seen, finished = Counter(), finished + 1
        else:
            assert tokens + len(tasks[following[0][0]].train[following[0][1]]) > budget
    assert (finished, seen) == (epochs, {})


@given(st.integers(0, 99), st.integers(1, 120), st.floats(0.3, 2), st.floats(0, 2), st.floats(0.4, 2))
def test_more_epochs_go_on_where_fewer_ended(tasks, seed, budget, first, more, weight):
    tasks, settings = [tasks[0], replace(tasks[1], weight=weight)], {"seed": seed, "tokens_per_step": budget}
    start, state = whole_run(tasks, epochs=first, **settings)
    rest, _ = whole_run(tasks, state, epochs=first + more, **settings)
    whole, end = whole_run(tasks, epochs=first + more, **settings)
    assert [*chain(*start, *rest)] == [*chain(*whole)]
    assert end["taken"] == pytest.approx({"a": 12 * (first + more), "b": 5 * weight * (first + more)}, abs=0.5001)


def test_tasks_are_spread_over_an_epoch_and_each_is_shuffled_anew(tasks):
    steps, _ = whole_run(tasks, seed=0, tokens_per_step=1, epochs=2)
    order = [step[0] for step in steps]
    for length in range(len(order)):
        assert sum(task for task, _ in order[:length]) == pytest.approx(length * 15 / 27, abs=1)
    assert order[:27] != order[27:]


@pytest.mark.parametrize(("epochs", "message"), [(0.01, "none of its 12 examples"), (4000, "at most 10,000 times")])
def test_epochs_that_come_to_nothing_or_to_no_end(tasks, epochs, message):
    with pytest.raises(UserError, match=message):
        EpochMixture(tasks, seed=0, tokens_per_step=1, epochs=epochs)


def test_a_part_of_an_epoch_does_not_allow_a_weight_without_end(tasks):
    with pytest.raises(UserError, match="so lower the weight"):
        EpochMixture([replace(tasks[0], weight=20_000)], seed=0, tokens_per_step=1, epochs=0.01)
