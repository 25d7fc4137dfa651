import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe.config import TaskConfig
from polymoe.data.encode import Encoder
from polymoe.data.examples import ExampleBuilder
from polymoe.data.records import Record
from polymoe.errors import UserError
from tests.helpers.texts import CHATML, PAIR, TOKENIZER, byte_tokenizer, jsonl, marked


def test_the_response_and_eos_are_the_targets(write, prepare):
    path = write("a.jsonl", jsonl({"q": "2+2=", "a": "4"}))
    assert marked(prepare(path, **PAIR).train) == ["2+2=«4<eos>»"]
    tokenizer = byte_tokenizer(CHATML, bos=True)
    assert marked(prepare(path, **PAIR, tokenizer=tokenizer, chat=False).train) == ["<bos>2+2=«4<eos>»"]
    assert marked(prepare(path, **PAIR, tokenizer=tokenizer).train) == ["<s>user\n2+2=</t>\n<s>assistant\n«4</t>»\n"]


def test_the_first_token_is_never_a_target(write, prepare):
    assert marked(prepare(write("a.csv", "q,a\n,yes\n"), **PAIR).train) == ["y«es<eos>»"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("{q} {{x}} {0.__class__} \\1", "{q} {{x}} {0.__class__} \\1"),
        (17.0, "17.0"),
        (0, "0"),
        (False, "false"),
        (["one", "two"], "one\ntwo"),
        ([1, 2], "[1, 2]"),
        ({"é": None}, '{"é": null}'),
    ],
)
def test_values_in_templates(write, prepare, value, text):
    path = write("a.jsonl", jsonl({"q": "?", "a.b c": value}))
    assert marked(prepare(path, prompt="{{{q}}}", response="{a.b c}").train) == [f"{{?}}«{text}<eos>»"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": "{q"}, r"tasks.t.text: found '\{' at character 1"),
        ({"text": "{q} }"}, r"found '\}' at character 5"),
        ({"text": "\ud83d{q}"}, r"tasks.t.text: .*half of a character"),
        ({"text": "{}"}, r"found '\{\}'"),
        ({"text": "{q.upper}"}, r"line 1: no column 'q.upper'"),
        ({"text": "q"}, r"tasks.t.text: found 'q', so every example would be the same"),
        ({"prompt": "{q}", "response": "a"}, r'tasks.t.response: .* write "\{a\}"'),
        ({"prompt": "Q", "response": "{a}"}, r'tasks.t.prompt: found .Q., .* write "\{q\}"'),
        ({"prompt": "Say {{ q }}", "response": "{a}"}, r'tasks.t.prompt: .* write "\{q\}"'),
        ({"prompt": "{q}", "response": "{{a}}"}, r'tasks.t.response: .* write "\{a\}"'),
        ({}, r"tasks.t: cannot tell what to train on; .* has the columns 'q', 'a', 'text'"),
    ],
)
def test_template_mistakes(write, prepare, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(write("a.jsonl", jsonl({"q": "1", "a": "2", "text": "3"})), **settings)


def test_a_fixed_prompt_is_allowed(write, prepare):
    assert marked(prepare(write("a.csv", "q,a\n1,2\n"), prompt="Story", response="{a}").train) == ["Story«2<eos>»"]


@pytest.mark.parametrize("text", ["{a}", "{", "}}", "{{ q }}", "{% raw %}", "{# a #}", "${a}", "%s %(a)s", "\\g<0>"])
def test_template_syntax_in_the_data_stays_text(write, prepare, text):
    turns = [{"role": role, "content": text} for role in ("user", "assistant")]
    path, chat = write("a.jsonl", jsonl({"q": text, "a": text, "messages": turns})), byte_tokenizer(CHATML)
    assert marked(prepare(path, **PAIR).train) == [f"{text}«{text}<eos>»"]
    for settings in (PAIR, {"messages": "messages"}):
        expected = f"<s>user\n{text}</t>\n<s>assistant\n«{text}</t>»\n"
        assert marked(prepare(path, **settings, tokenizer=chat).train) == [expected]


def test_conversations_in_a_table(write, prepare):
    settings = {"tokenizer": byte_tokenizer(CHATML), "roles": {"gpt": "assistant"}}
    table = 'id;Messages\r\n1;" [{""role"": ""GPT"",\r\n""content"": ""hi""}]"\r\n2;\r\n'
    store = prepare(write("a.csv", table), **settings).train
    assert (marked(store), store.num_dropped) == (["<s>assistant\n«hi</t>»\n"], 1)
    with pytest.raises(UserError, match=r"line 2: .*the key 'role' appears twice"):
        prepare(write("a.csv", table.replace("content", "role")), **settings)


def test_an_obvious_column_needs_no_setting(write, prepare):
    assert marked(prepare(write("a.csv", "id;Text\n1;hello\n")).train) == ["h«ello<eos>»"]
    chat = write("a.jsonl", jsonl({"id": 1, "messages": [{"role": "assistant", "content": "hi"}]}))
    assert marked(prepare(chat, tokenizer=byte_tokenizer(CHATML)).train) == ["<s>assistant\n«hi</t>»\n"]


def test_long_documents_are_split(write, prepare):
    store = prepare(write("a.txt", "abcdefg\n\nhi"), seq_len=4).train
    assert marked(store) == ["a«bcd»", "d«efg»", "g«<eos>»", "h«i<eos>»"]
    assert (store.num_truncated, store.num_dropped) == (0, 0)


@given(st.text("abc", min_size=1, max_size=60), st.integers(2, 20))
def test_every_token_of_a_document_is_predicted_once(text, seq_len):
    task = TaskConfig(train="a.txt")
    encoder = Encoder(TOKENIZER, task, "t", seq_len=seq_len)
    pieces = [item.example for item in encoder.encode([ExampleBuilder(task, "t").build(Record("", {"text": text}))])]
    assert max(map(len, pieces)) <= seq_len
    assert TOKENIZER.decode([int(t) for piece in pieces for t in piece.tokens[piece.is_target]]) == text[1:] + "<eos>"


def test_long_pairs_are_truncated_or_dropped_and_counted(write, prepare):
    path = write("a.csv", "q,a\nab,c\nab,cdef\nabcd,e\nab, \n")
    store = prepare(path, **PAIR, seq_len=4).train
    assert marked(store) == ["ab«c<eos>»", "ab«cd»"]
    assert (store.num_tokens, store.num_targets, store.num_truncated, store.num_dropped) == (8, 4, 1, 2)
    assert store.lengths.tolist() == [4, 4]
    assert store.max_token_id == TOKENIZER.convert_tokens_to_ids("d")
    with pytest.raises(UserError, match=r"tasks.t.train: none of the 4 records .* Raise train.seq_len"):
        prepare(path, **PAIR, seq_len=2)


def test_a_tokenizer_without_eos_is_refused(write, prepare):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = None
    with pytest.raises(UserError, match="no EOS token"):
        prepare(write("a.txt", "text"), tokenizer=tokenizer)
