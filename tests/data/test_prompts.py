import re

import pytest

from polymoe import UserError
from polymoe.config import TaskConfig
from polymoe.data.prompts import eval_prompts, read_prompts
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl

CHAT = byte_tokenizer(CHATML, bos=True)
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
ASKED = "<s>user\na</t>\n<s>assistant\nb</t>\n<s>user\nc</t>\n<s>assistant\n"


def texts(prompts):
    return [CHAT.decode(prompt.tokens) for prompt in prompts.items]


@pytest.mark.parametrize(("tokenizer", "chat"), [(TOKENIZER, True), (CHAT, True), (CHAT, False)])
@pytest.mark.parametrize("holds_out", [False, True])
def test_eval_prompts_are_the_eval_examples_up_to_their_targets(write, prepare, tokenizer, chat, holds_out):
    """With repeated records, and dropped ones."""
    records = [{"q": "?" * 50 if n % 5 == 0 else f"q{n % 17}", "a": f"{n % 17}" * (n % 3)} for n in range(60)]
    path = write("a.jsonl", jsonl(*records))
    settings = PAIR | {"chat": chat} | ({"holdout": 0.5} if holds_out else {"eval": path})
    examples = prepare(path, tokenizer=tokenizer, seq_len=40, max_eval_examples=9, **settings).eval
    prompts = eval_prompts("t", TaskConfig(train=path, **settings), examples, tokenizer)
    assert prompts.end_tokens == ({0, 3} if chat and tokenizer is CHAT else {0})
    assert len(examples) == 9
    for prompt, example in zip(prompts.items, examples, strict=True):
        assert prompt.tokens == example.tokens[: example.is_target.argmax()].tolist()
        assert prompt.reference == tokenizer.decode(example.tokens[example.is_target][:-1]) == prompt.record.values["a"]


def test_a_conversation_is_asked_for_its_last_assistant_turn(write, prepare):
    path = write("a.jsonl", jsonl({"messages": TURNS}, {"messages": TURNS[:1]}, {"messages": TURNS[:3]}))
    task = TaskConfig(train=path, eval=path)
    prompts = eval_prompts("t", task, prepare(path, eval=path, tokenizer=CHAT).eval, CHAT)
    first = "<s>user\na</t>\n<s>assistant\n"
    assert (texts(prompts), [prompt.reference for prompt in prompts.items]) == ([ASKED, first], ["d", "b"])
    assert texts(read_prompts(path, {"t": task}, None, CHAT, by_task=False)) == [ASKED, first, ASKED]


def test_a_turn_of_weight_zero_is_no_reference(write, prepare):
    ignored = [*TURNS[:3], TURNS[3] | {"weight": 0}]
    path = write("a.jsonl", jsonl({"messages": ignored[2:]}, {"messages": ignored}))
    examples = prepare(path, eval=path, tokenizer=CHAT).eval
    prompts = eval_prompts("t", TaskConfig(train=path, eval=path), examples, CHAT)
    assert (examples.num_dropped, [prompt.reference for prompt in prompts.items]) == (1, ["b"])


@pytest.fixture
def read(write, tmp_path):
    tasks = {
        "sums": TaskConfig(train=tmp_path / "s.jsonl", prompt="Q: {q}", response="{a}", chat=False),
        "more sums": TaskConfig(train=tmp_path / "m.jsonl", prompt="Q: {q}", response="{b}", chat=False),
        "zh": TaskConfig(train=tmp_path / "z.tsv", columns=["zh", "en"], prompt="{en}", response="{zh}"),
        "plays": TaskConfig(train=tmp_path / "p.txt"),
    }
    return lambda name, content, task=None, by_task=False: read_prompts(
        write(name, content), tasks, task, CHAT, by_task
    )


@pytest.mark.parametrize(
    ("name", "content", "task", "expected"),
    [
        ("p.jsonl", jsonl({"q": "007"}, {"q": "{q}"}), None, ["<bos>Q: 007", "<bos>Q: {q}"]),
        ("p.csv", "id,en\n1,NA\n", None, ["<s>user\nNA</t>\n<s>assistant\n"]),
        ("p.tsv", "Hi\n", None, ["<s>user\nHi</t>\n<s>assistant\n"]),
        ("p.tsv", "你好\tHi\n", None, ["<s>user\nHi</t>\n<s>assistant\n"]),
        ("p.tsv", "EN\tid\nHi\t1\n", "zh", ["<s>user\nHi</t>\n<s>assistant\n"]),
        (
            "p.csv",
            '\ufeffsep=;\r\nTo ask;\r\nid; Q \r\n1;"a,\r\nb"\r\n;\r\n2;\r\n',
            None,
            ["<bos>Q: a,\nb", "<bos>Q: "],
        ),
        ("p.txt", "one\ntwo\n\nthree", "sums", ["<bos>Q: one\ntwo", "<bos>Q: three"]),
        ("p.txt", "To be", "plays", ["<bos>To be"]),
    ],
)
def test_unlabelled_records_are_written_as_their_task_writes_them(read, name, content, task, expected):
    assert texts(read(name, content, task)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("p.txt", "To be"), "several tasks (sums, more sums, zh, plays). Choose one with --task"),
        (("p.jsonl", jsonl({"q": "1"}), None, True), "several tasks (sums, more sums)"),
        (("p.jsonl", jsonl({"q": "1"}), "sum"), "no task 'sum'. Did you mean 'sums'?"),
        (("p.jsonl", jsonl({"other": "1"})), "line 1: no column 'q'"),
        (("p.jsonl", jsonl({"q": "1"}, {"q": None})), "line 2: found null in column 'q'"),
        (("p.jsonl", jsonl({"q": "1"}, {"q": "\ud83d"})), "line 2: found '\\ud83d', which is half of a character"),
        (("p.csv", b"q\ncaf\xe9", "sums"), "settings apply only to prompts with the extension of its files"),
        (("p.ndjson", "[1]", "sums"), "set 'format: json'. A task's settings apply only"),
        (("p.csv", "q\nWell, why?", "sums"), "Put quotes around a cell that holds the delimiter"),
        (("p.jsonl", ""), "holds no records"),
    ],
)
def test_mistakes_in_unlabelled_records_are_named(read, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(*arguments)


def test_lines_that_may_be_meant_as_prompts_get_a_warning(read, caplog):
    read("p.txt", "one\n\ntwo", "sums")
    assert caplog.messages == []
    assert texts(read("p.txt", "one\ntwo", "sums")) == ["<bos>Q: one\ntwo"]
    assert "one prompt of several lines. Blank lines separate prompts." in caplog.text


def test_the_case_of_columns_does_not_matter_without_a_header(write, tmp_path):
    task = TaskConfig(train=tmp_path / "z.tsv", columns=["ZH", "EN"], prompt="{en}", response="{zh}", chat=False)
    assert texts(read_prompts(write("p.tsv", "Hi"), {"t": task}, None, CHAT, by_task=False)) == ["<bos>Hi"]
