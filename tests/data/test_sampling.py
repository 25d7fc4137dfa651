from collections import Counter

import pytest

from polymoe.config import TaskConfig
from polymoe.data import prepare_tasks
from polymoe.data.encode import Encoder
from polymoe.data.prompts import eval_prompts
from polymoe.errors import UserError
from tests.data.test_tasks import numbered, numbers
from tests.helpers.texts import PAIR, TOKENIZER, jsonl


def test_a_sample_is_spread_and_part_of_any_larger_one(write, prepare):
    path = write("a.csv", numbered(1000))
    small, large = (numbers(prepare(path, **PAIR, max_examples=most).train) for most in (70, 200))
    assert (len(small), len(large), set(small) < set(large)) == (70, 200, True)
    # Neither a sorted file nor one whose labels take turns loses a class.
    for labels in ([number // 100 for number in small], [number % 10 for number in small]):
        assert len(Counter(labels)) == 10
        assert max(Counter(labels).values()) <= 9


def test_it_holds_out_in_proportion_and_from_the_holdout_of_the_whole(write, prepare):
    path = write("a.csv", numbered(1000))
    whole, part, ample = (prepare(path, **PAIR, holdout=0.2, max_examples=most) for most in (None, 100, 800))
    assert (len(part.train), len(part.eval), part.num_overlapping) == (100, 25, 0)
    assert set(numbers(part.train)) < set(numbers(whole.train))
    assert set(numbers(part.eval)) < set(numbers(whole.eval))
    assert (numbers(ample.train), numbers(ample.eval)) == (numbers(whole.train), numbers(whole.eval))


def test_little_more_than_the_sample_is_tokenised(write, prepare, monkeypatch):
    seen, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, raw: encode(self, (seen.append(each) or each for each in raw)))
    for _ in range(2):
        prepare(write("a.csv", numbered(2000)), **PAIR, holdout=0.05, max_examples=100)
    assert 105 <= len(seen) < 150


def test_dropped_records_are_made_up_for(write, prepare):
    path = write("a.csv", numbered(1000))
    task = prepare(path, **PAIR, seq_len=3, max_examples=40)
    assert (len(task.train), max(numbers(task.train)) < 100) == (40, True)
    with pytest.raises(UserError, match="none of the 1,000 records"):
        prepare(path, prompt="long {q}", response="{a}", seq_len=3, max_examples=40)


def test_the_pieces_of_documents_are_the_examples(write, prepare):
    path = write("a.jsonl", jsonl(*({"text": f"{number:03}" * 10} for number in range(100))))
    task = prepare(path, seq_len=8, holdout=0.1, max_examples=18)
    assert (len(task.train), len(task.eval)) == (18, 2)


@pytest.mark.parametrize("limits", [(150, None), (None, 150), (150, 200)])
def test_no_task_trains_on_a_question_that_another_evaluates(write, tmp_path, limits):
    config = {
        name: TaskConfig(
            train=write(f"{name}.csv", numbered(300).replace("x", name)), holdout=0.2, max_examples=most, **PAIR
        )
        for name, most in zip("yz", limits, strict=True)
    }
    tasks = prepare_tasks(config, TOKENIZER, cache=tmp_path / "cache")
    trained, held = ({n for task in tasks for n in numbers(getattr(task, side))} for side in ("train", "eval"))
    assert held
    assert not trained & held
    assert all(len(task.train) == most for task, most in zip(tasks, limits, strict=True) if most == 150)


@pytest.mark.parametrize("side", ["train", "eval"])
def test_generation_asks_for_the_sampled_records(write, tmp_path, side):
    config = TaskConfig(**{side: write("a.csv", numbered(500))}, holdout=0.5, max_examples=10, **PAIR)
    (task,) = prepare_tasks({"t": config}, TOKENIZER, cache=tmp_path / "cache")
    asked = [int(prompt.record.cell("q")) for prompt in eval_prompts("t", config, task.eval, TOKENIZER).items]
    assert asked == numbers(task.eval)
    assert (len(asked), max(asked) > 400) == (10, True)
