"""Which evaluations a run keeps example by example."""

import json

import numpy as np
import pytest

from polymoe.errors import UserError
from polymoe.evidence.changes import ExampleScores
from polymoe.evidence.evaluations import add_evaluation, comparable, read_evaluations, rewind_evaluations
from polymoe.store.folder import RunFolder


def evaluate(folder, steps, resumable=()):
    """The loss of a is lowest at step 13, and that of b keeps falling. From step 21 on, b has other examples."""
    for step in steps:
        a = ExampleScores("a", np.full(3, abs(step - 13.0)), np.ones(3, np.int32))
        b = ExampleScores(f"b{step > 20}", np.full(2, 1 / (1 + step)), np.ones(2, np.int32))
        add_evaluation(folder, step, {"a": {"loss": a}, "b/c": {"loss": b}}, resumable)
    return folder.scored_steps()


def test_few_are_kept_and_among_them_each_tasks_first_and_best(tmp_path):
    folder = RunFolder(tmp_path)
    assert evaluate(folder, range(51)) == [0, 8, 13, 16, 21, 24, 32, 40, 48, 50]
    stored = read_evaluations(folder)
    assert list(comparable(stored, "b/c", "loss")) == [21, 24, 32, 40, 48, 50]
    assert stored[16]["a"]["loss"].mean == 3


def test_a_run_that_goes_back_to_a_checkpoint_ends_with_the_same_ones(tmp_path):
    folder, whole = RunFolder(tmp_path / "killed"), RunFolder(tmp_path / "whole")
    evaluate(folder, range(19), resumable=[11])
    rewind_evaluations(folder, 11)
    assert folder.scored_steps() == evaluate(whole, range(12))
    assert evaluate(folder, range(12, 15)) == evaluate(whole, range(12, 15))


def test_a_users_file_is_neither_replaced_nor_removed(tmp_path):
    evaluate(folder := RunFolder(tmp_path), [0])
    np.savez(folder.scores(1), scores=np.arange(3))
    rewind_evaluations(folder, -1)
    assert folder.scored_steps() == [1]
    with pytest.raises(UserError, match="is no earlier output of this kind"):
        evaluate(folder, [1])


def test_a_newer_format_is_refused(tmp_path):
    evaluate(folder := RunFolder(tmp_path), [0])
    np.savez(folder.scores(0), scores=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    with pytest.raises(UserError, match="has format 2"):
        read_evaluations(folder)
