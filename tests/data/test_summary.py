from dataclasses import replace

from rich.console import Console

from polymoe.data import summarize
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl


def printed(*tasks):
    console = Console(width=2000, color_system=None)
    with console.capture() as capture:
        console.print(summarize(tasks, TOKENIZER))
    return capture.get()


def test_counts_and_shares(write, prepare):
    short = prepare(write("a.csv", "q,a\n?,x\n!,y\n"), eval=write("e.csv", "q,a\n?,z\n"), weight=3, **PAIR)
    long = prepare(write("b.csv", "q,a\n?,abcdef\ntoo long,x\n"), seq_len=5, **PAIR)
    text = printed(replace(short, name="short"), replace(long, name="long"))
    rows = [line.split() for line in text.splitlines()]
    assert ["short", "2", "1", "4", "60.0%", "0", "0"] in rows
    assert ["long", "1", "0", "4", "40.0%", "1", "1"] in rows
    assert "short: ?⟦x<eos>⟧" in text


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
    assert text.count(r"[red]\x07") == 2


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
