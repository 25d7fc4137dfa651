from dataclasses import replace

import pytest
from rich.console import Console

from polymoe.data import summarize
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl


def printed(*tasks, by_epochs=False):
    console = Console(width=2000, color_system=None)
    with console.capture() as capture:
        console.print(summarize(tasks, TOKENIZER, by_epochs))
    return capture.get()


def test_counts_and_shares(write, prepare):
    short = prepare(write("a.csv", "q,a\n?,x\n!,y\n"), eval=write("e.csv", "q,a\n?,z\n"), weight=3, **PAIR)
    long = prepare(write("b.csv", "q,a\n?,abcdef\ntoo long,x\n"), seq_len=5, **PAIR)
    text = printed(replace(short, name="short"), replace(long, name="long"))
    rows = [line.split() for line in text.splitlines()]
    assert ["short", "2", "1", "4", "60.0%", "0", "0"] in rows
    assert ["long", "1", "0", "4", "40.0%", "1", "1"] in rows
    assert "short: ?⟦x<eos>⟧" in text
    assert "75.0%" in printed(short, long, by_epochs=True)


def test_lengths_cover_both_sides(write, prepare):
    path = write("a.csv", "q,a\n" + "".join(f"{'?' * length},a\n" for length in range(1, 100)))
    text = printed(prepare(path, eval=write("e.csv", f"q,a\n{'e' * 1500},a\n"), **PAIR))
    assert ["t", "3", "52", "97", "1,502"] in [line.split() for line in text.splitlines()]


def test_a_watched_task_is_marked(write, prepare):
    text = printed(prepare(None, eval=write("e.csv", "q,a\n?,x\n"), **PAIR))
    assert ["t", "watched", "1", "2", "-", "0", "0"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "chat"])
def test_a_long_opening_leaves_the_examples_own_text_visible(write, prepare, template):
    path = write("a.csv", f"q,a\nFirst words {'q' * 900} last words,x\nOther,y\n")
    settings = {"system": "Be brief. " * 200, "prompt": "Read this. " * 50 + "{q}", "response": "{a}"}
    example = printed(prepare(path, tokenizer=byte_tokenizer(template), **settings)).splitlines()[-1]
    assert all(words in example for words in ("Be brief.", "First words", "last words"))
    assert len(example) < 700


def test_a_records_own_system_prompt_leaves_its_question_visible(write, prepare):
    records = [{"system": letter * 900, "prompt": f"First words {'q' * 900}", "completion": "x"} for letter in "ab"]
    path = write("a.jsonl", jsonl(*records))
    assert "user\\nFirst words" in printed(prepare(path, tokenizer=byte_tokenizer(CHATML)))


def test_overlap_withheld_examples_and_unseen_reasoning_are_told(write, prepare):
    task = prepare(write("a.csv", "q,a\n?,x\n!,y\n"), eval=write("e.csv", "q,a\n?,z\n.,x\n"), **PAIR)
    assert "t: 1 of the 2 eval examples have a prompt or a record that is also trained on" in printed(task)
    assert "leaves out" not in printed(task)
    task.train.num_unseen_reasoning = 3
    text = printed(replace(task, num_withheld=4))
    assert "t: training leaves out 4 of its examples" in text
    assert "t: the chat template leaves out the reasoning of 3 earlier turns" in text


def test_names_and_data_stay_text(write, prepare):
    task = prepare(write("a.jsonl", jsonl({"q": "[/b]:smile:", "a": "\x1b[2J\n\u202e"})), **PAIR)
    text = printed(replace(task, name="[red]\x07"))
    assert r"[red]\x07: [/b]:smile:⟦\x1b[2J\n\u202e<eos>⟧" in text
    assert text.count(r"[red]\x07") == 3


def test_long_examples_are_shortened(write, prepare):
    messages = [{"role": role, "content": "x" * 500} for role in ["user", "assistant"] * 10]
    task = prepare(write("a.jsonl", jsonl({"messages": messages})), tokenizer=byte_tokenizer(CHATML), seq_len=20_000)
    example = printed(task).splitlines()[-1]
    assert len(example) < 1300
    assert example.endswith(r"x</t>⟧\n")


def test_without_training_data_the_eval_data_is_shown(write, prepare):
    path = write("a.csv", "q,a\n?,x\n")
    text = printed(prepare(path, eval=path, eval_only=True, **PAIR))
    assert ["t", "0", "1", "2", "-", "0", "0"] in [line.split() for line in text.splitlines()]
    assert "t: ?⟦x<eos>⟧" in text
