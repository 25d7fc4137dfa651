"""Each common layout of a conversation gives the tokens of OpenAI's."""

import json

import pytest

from polymoe.config import TaskConfig
from polymoe.data.prompts import read_prompts
from polymoe.errors import UserError
from tests.helpers.texts import byte_tokenizer, jsonl, marked

TOKENIZER = byte_tokenizer(
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}<s>{{ m.role[0] }}:"
    "{{ '(' + m.reasoning + ')' if m.reasoning }}{{ m.content }}{% if 'tool_calls' in m %}"
    "<call>{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}</t>"
    "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
FUNCTION, SCHEMA = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
RESULT = {"role": "tool", "content": '{"n": 3}'}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def parts(role, **values):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in values.items()]}


LAYOUTS = {
    "<s>u:q</t><s>a:«a</t>»": [
        {"messages": json.dumps([Q, A])},
        {"conversations": sharegpt(("human", "q"), ("gpt", "a")), "system": "", "tools": ""},
        {"messages": [parts("user", text="q"), A | {"content": [{"type": "text", "text": "a"}]}]},
        {"messages": [Q, A | {"tool_calls": [], "reasoning_content": "", "weight": "1"}]},
        {"prompt": [Q], "completion": [A]},
        {"prompt": json.dumps([Q]), "completion": json.dumps([A])},
        {"prompt": json.dumps([Q], indent=1), "completion": A},
        {"prompt": [Q], "completion": "a"},
        {"prompt": "q", "completion": [A]},
        {"prompt": "q", "completion": "a"},
        {"instruction": "q", "input": "", "output": "a"},
    ],
    "<s>s:S</t><s>u:q</t><s>a:«a</t>»": [
        {"system": "S", "messages": [Q, A]},
        {"System": "S", "messages": [{"role": "system", "content": "S"}, Q, A]},
        {"system": "S", "prompt": "q", "completion": "a"},
        {"system": "S", "instruction": "q", "output": "a"},
    ],
    "<s>u:q</t><s>a:«(r)a</t>»": [
        *({"messages": [Q, A | {key: "r"}]} for key in ("reasoning_content", "reasoning", "thinking")),
        {"messages": [Q, parts("assistant", reasoning="r", text="a")]},
        {"messages": [Q, A | {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]}]},
        {"prompt": "q", "completion": "<think>\nr\n</think>\n\na"},
    ],
    "<s>u:q</t><s>a:a</t><s>u:q</t><s>a:«a</t>»": [
        *({"messages": [Q, A | {"weight": zero}, Q, A]} for zero in (0, 0.0, "0", False)),
        *({"messages": [Q, A | {key: False}, Q, A]} for key in ("train", "loss", "loss_mask", "loss_weight")),
        {"prompt": [Q, A, Q], "completion": [A]},
    ],
    "<s>u:q</t><s>a:«a</t>»<s>u:q\ni</t><s>a:«b</t>»": [
        {"history": [["q", "a"]], "instruction": "q", "input": "i", "output": "b"}
    ],
    'f;<s>u:q</t><s>a:«<call>f{"x": 1}</t>»<s>t:{"n": 3}</t><s>a:«a</t>»': [
        {
            "tools": [{"type": "function", "function": SCHEMA}],
            "messages": [Q, {"role": "assistant", "tool_calls": [{"id": "1", "function": FUNCTION}]}, RESULT, A],
        },
        {
            "tools": [SCHEMA],
            "messages": [Q, A | {"content": None, "tool_calls": [FUNCTION]}, RESULT | {"content": {"n": 3}}, A],
        },
        {
            "functions": [SCHEMA],
            "messages": [Q, {"role": "assistant", "function_call": FUNCTION}, RESULT | {"role": "function"}, A],
        },
        {
            "tools": [SCHEMA],
            "messages": [Q, A | {"content": "", "tool_calls": [{"name": "f", "args": {"x": 1}}]}, RESULT, A],
        },
        {"tools": [SCHEMA], "prompt": "q", "completion": [{"role": "assistant", "function_call": FUNCTION}, RESULT, A]},
        {"tools": [SCHEMA], "messages": [Q, parts("assistant", tool_call=json.dumps(FUNCTION)), RESULT, A]},
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": sharegpt(
                ("human", "q"), ("function_call", json.dumps(FUNCTION)), ("observation", '{"n": 3}'), ("gpt", "a")
            ),
        },
    ],
}


@pytest.mark.parametrize(("expected", "record"), [(text, record) for text in LAYOUTS for record in LAYOUTS[text]])
def test_a_layout_is_read_as_its_author_means_it(write, prepare, expected, record):
    assert marked(prepare(write("a.jsonl", jsonl(record)), tokenizer=TOKENIZER).train) == [expected]


def test_a_template_that_is_only_a_column_of_messages_is_a_chat(write, prepare):
    path = write("a.jsonl", jsonl({"ask": [Q], "reply": [A], "text": json.dumps([A])}))

    def example(prompt, response):
        return marked(prepare(path, tokenizer=TOKENIZER, prompt=prompt, response=response).train)[0]

    assert example("{ask}", "{reply}") == "<s>u:q</t><s>a:«a</t>»"
    assert example("Sum up {ask}", "{text}") == f"<s>u:Sum up {json.dumps([Q])}</t><s>a:«{json.dumps([A])}</t>»"


@pytest.mark.parametrize("record", [{"prompt": [Q]}, {"prompt": "q"}, {"instruction": "q"}, {"messages": [Q]}])
def test_unlabelled_prompts_have_the_same_layouts(write, record):
    path = write("a.jsonl", jsonl(record))
    prompts = read_prompts(path, {"t": TaskConfig(train=path)}, None, TOKENIZER, by_task=False)
    assert TOKENIZER.decode(prompts.items[0].tokens) == "<s>u:q</t><s>a:"


def test_unlabelled_prompts_go_to_the_task_that_has_their_layout(write):
    tasks = {
        "plays": TaskConfig(train=write("plays.txt", "To be")),
        "chats": TaskConfig(train=write("chats.jsonl", jsonl({"messages": [Q, A]}))),
        "alpaca": TaskConfig(train=write("alpaca.jsonl", jsonl({"instruction": "q", "output": "a"}))),
        "named": TaskConfig(train="absent.jsonl", prompt="Q: {prompt}", response="{a}"),
    }
    for name, record in {"chats": {"messages": [Q]}, "alpaca": {"instruction": "q"}, "named": {"prompt": "q"}}.items():
        assert read_prompts(write("a.jsonl", jsonl(record)), tasks, None, TOKENIZER, by_task=False).task == name


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"system": "S", "messages": [{"role": "system", "content": "T"}, Q, A]},
            "column and the system message differ",
        ),
        ({"messages": [Q, A | {"weight": "no"}]}, "message 2: found 'no' as the 'weight'"),
        ({"messages": [Q, A | {"tool_calls": [FUNCTION | {"arguments": "{x"}]}]}, "arguments of 'f'.* not valid JSON"),
        ({"messages": [Q, A | {"tool_calls": [{"arguments": {}}]}]}, "Give it a 'name'"),
        ({"conversations": sharegpt(("human", "q"), ("function_call", "f(1)"))}, "message 2: found 'f.1.' in the call"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "f", "with": {"x": 1}}]}]}, "Name that key 'arguments'"),
        ({"messages": [Q, A | {"content": "", "function_calls": "f()"}]}, "found only 'function_calls'"),
        ({"prompt": str([Q]), "completion": str([A])}, "not valid JSON"),
        ({"instruction": "q", "output": "a", "history": ["q"]}, r"\[question, answer\] pairs"),
    ],
)
def test_mistakes_in_a_layout_are_named(write, prepare, record, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        prepare(write("a.jsonl", jsonl(record)), tokenizer=TOKENIZER)
