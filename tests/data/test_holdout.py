"""What is evaluated is not trained on, by any task."""

import hashlib
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe.config import TaskConfig
from polymoe.data import holdout, prepare_tasks
from polymoe.errors import UserError
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl, marked

WORDS = [{"en": f"en{number}.", "de": f"de{number}.", "fr": f"fr{number}."} for number in range(200)]
TO_GERMAN = {"prompt": "{en}", "response": "{de}"}


def numbers(store):
    """The first number in each example."""
    return {int(re.search(r"\d+", text)[0]) for text in marked(store)}


def answered(prompts, answers):
    return jsonl(*({"q": f"q{q}.", "a": f"a{a}."} for a in range(answers) for q in range(prompts)))


@pytest.fixture
def together(tmp_path):
    def together(*settings, **options):
        tasks = {f"t{number}": TaskConfig(**each) for number, each in enumerate(settings)}
        return prepare_tasks(tasks, TOKENIZER, cache=tmp_path / "cache", **options)

    return together


def test_unrelated_records_are_held_out_by_the_lowest_hashes_of_their_cells(write, prepare):
    def rank(number):
        cells = json.dumps([WORDS[number]["de"], WORDS[number]["en"]])
        return hashlib.blake2b(cells.encode(), digest_size=8).digest()

    task = prepare(write("a.jsonl", jsonl(*WORDS)), **TO_GERMAN, holdout=0.1)
    assert numbers(task.eval) == set(sorted(range(200), key=rank)[:20])


@pytest.mark.parametrize(("prompts", "answers", "share", "held"), [(50, 4, 0.2, 10), (4, 10, 0.05, 1), (2, 3, 0.9, 1)])
def test_the_answers_to_one_prompt_stay_on_one_side(write, prepare, prompts, answers, share, held):
    task = prepare(write("a.jsonl", answered(prompts, answers)), **PAIR, holdout=share)
    assert (len(task.eval), len(task.train)) == (held * answers, (prompts - held) * answers)
    assert (numbers(task.eval) & numbers(task.train), task.num_overlapping) == (set(), 0)


def test_chats_that_render_alike_stay_on_one_side(write, prepare):
    def chat(number, copy):
        return [{"role": "user", "content": f"q{number}", "id": copy}, {"role": "assistant", "content": "a"}]

    path = write("a.jsonl", jsonl(*({"messages": chat(number, copy)} for number in range(20) for copy in range(3))))
    task = prepare(path, tokenizer=byte_tokenizer(CHATML), holdout=0.2)
    assert (len(numbers(task.eval)), numbers(task.eval) & numbers(task.train)) == (4, set())


def test_a_prompt_with_many_answers_is_no_likelier_to_be_held_out(write, prepare):
    path = write("a.jsonl", answered(100, 8) + jsonl(*({"q": f"q{q}.", "a": "a"} for q in range(100, 900))))
    held = numbers(prepare(path, **PAIR, holdout=0.25).eval)
    assert 0.05 < sum(number < 100 for number in held) / len(held) < 0.18


@pytest.mark.parametrize("prompt", ["Write a word.", ""])
def test_a_task_with_one_prompt_is_split_by_its_responses(write, prepare, prompt):
    task = prepare(write("a.jsonl", jsonl(*WORDS)), prompt=prompt, response="{de}", holdout=0.1)
    assert (len(task.train), len(task.eval), task.num_overlapping) == (180, 20, 0)


def test_a_prompt_that_most_records_have_stays_in_training(write, prepare):
    path = write("a.jsonl", answered(1, 50) + jsonl(*({"q": f"q{q}.", "a": "a"} for q in range(1, 4))))
    assert numbers(prepare(path, **PAIR, holdout=0.1).eval) == {1, 2, 3}


def test_prompts_too_common_to_hold_out_are_split_and_counted(write, prepare, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_HELD_OUT_RECORDS", 20)
    task = prepare(write("a.jsonl", answered(3, 30)), **PAIR, holdout=0.1)
    assert (len(task.eval), task.num_overlapping) == (9, 9)


@pytest.mark.parametrize(
    ("other", "held"),
    [
        ({"prompt": "Say {en}", "response": "{de}!", "holdout": 0.1}, 20),
        ({"prompt": "{fr}", "response": "{en}", "holdout": 0.1}, 20),
        ({"prompt": "{de}", "response": "{fr}", "holdout": 0.3}, 60),
        ({"prompt": "A word:", "response": "{fr}", "holdout": 0.1}, 20),
        ({"text": "{fr}", "holdout": 0.05}, 20),
    ],
)
def test_tasks_that_share_a_file_hold_out_the_same_records(write, together, other, held):
    path = write("a.jsonl", jsonl(*WORDS))
    first, second = together({"train": path, "holdout": 0.1} | TO_GERMAN, {"train": path} | other)
    assert numbers(first.eval) == numbers(second.eval) == set(range(200)) - numbers(first.train)
    assert numbers(first.train) == numbers(second.train)
    assert (len(first.eval), first.num_overlapping, second.num_overlapping) == (held, 0, 0)


def test_a_prompt_stays_on_one_side_across_files(write, together):
    files = [write(f"{key}.jsonl", jsonl(*({"q": w["en"], "a": w[key]} for w in WORDS))) for key in ("de", "fr")]
    for share in (0.05, 0):
        first, second = together({"train": files[0]} | PAIR, {"train": files[1], "holdout": share} | PAIR)
        assert numbers(first.eval) == set(range(200)) - numbers(second.train) != set()


@pytest.mark.parametrize("has_eval", [False, True])
def test_a_task_without_a_holdout_leaves_out_what_others_hold_out(write, together, has_eval):
    path = write("a.jsonl", jsonl(*WORDS))
    own = {"eval": write("e.jsonl", jsonl({"fr": "fr999."}))} if has_eval else {"holdout": 0}
    settings = {"train": path} | TO_GERMAN, {"train": path, "text": "{fr} and more"} | own
    first, second = together(*settings)
    assert numbers(first.eval) == set(range(200)) - numbers(second.train)
    assert (len(first.eval), second.num_withheld, len(second.eval)) == (10, 10, has_eval)
    assert together(*settings, eval_only=True)[0].eval.fingerprint == first.eval.fingerprint


def test_prompts_that_connect_all_records_of_two_tasks_give_way_in_one(write, together):
    path = write("a.jsonl", answered(40, 5))
    first, second = together({"train": path} | PAIR, {"train": path, "prompt": "{a}", "response": "{q}"})
    assert (len(first.eval), first.num_overlapping, len(second.eval), second.num_overlapping) == (10, 0, 10, 10)


def test_no_task_is_left_without_training_examples(write, together):
    large = {"train": write("a.jsonl", jsonl(*WORDS)), "holdout": 0.5} | TO_GERMAN
    held = sorted(numbers(together(large)[0].eval))[:2]
    small = {"train": write("b.jsonl", jsonl(*(WORDS[number] for number in held)))} | TO_GERMAN
    first, second = together(large, small)
    assert (len(second.train), numbers(second.train) & numbers(first.eval)) == (1, set())
    with pytest.raises(UserError, match=r"tasks.t1.train: other tasks hold out all of its records"):
        together(large, small | {"holdout": 0})


def test_overlap_with_an_eval_file_is_counted_over_all_tasks(write, together):
    asked = [WORDS[0], WORDS[1] | {"de": "anders"}, WORDS[150], WORDS[199]]
    first = {"train": write("a.jsonl", jsonl(*WORDS[:100])), "eval": write("e.jsonl", jsonl(*asked))} | TO_GERMAN
    second = {"train": write("b.jsonl", jsonl(*WORDS[100:160])), "text": "{fr}", "holdout": 0}
    task = together(first, second)[0]
    assert (len(task.train), len(task.eval), task.num_overlapping) == (100, 4, 3)


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_each_node_gets_the_lowest_that_it_is_connected_to(links):
    expected = list(range(30))
    for left, right in links:
        low, high = sorted([expected[left], expected[right]])
        expected = [low if root == high else root for root in expected]
    assert holdout._roots(30, *np.array(links, int).reshape(-1, 2).T).tolist() == expected


def test_a_conversation_that_is_stored_once_for_each_answer_stays_on_one_side(write, prepare):
    """All start with one greeting, which relates none of them."""

    def chat(number, answers):
        texts = ["Hi", "Hello", *(f"{kind}{number}.{turn}" for turn in range(answers) for kind in "qa")]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}

    path = write("a.jsonl", jsonl(*(chat(number, answers) for number in range(20) for answers in (1, 2, 3))))
    task = prepare(path, tokenizer=byte_tokenizer(CHATML), holdout=0.2)
    assert (len(task.eval), len(numbers(task.eval))) == (12, 4)
    assert numbers(task.train) == set(range(20)) - numbers(task.eval)


def test_a_task_that_writes_for_a_few_labels_takes_no_class_from_a_classifier(write, together):
    path = write("a.jsonl", jsonl(*({"text": f"t{n}.", "label": ("pos", "neg")[n % 2]} for n in range(400))))
    directions = ("{text}", "{label}"), ("{label}", "{text}")
    classifier, writer = together(*({"train": path, "prompt": a, "response": b} for a, b in directions))
    assert (len(classifier.eval), numbers(classifier.eval)) == (20, numbers(writer.eval))
    assert {number % 2 for number in numbers(classifier.eval)} == {0, 1}
