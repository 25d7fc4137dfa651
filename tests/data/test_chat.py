import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from polymoe.data.chat import Chat, ChatTemplate
from polymoe.errors import UserError
from tests.data.conftest import CHATML, byte_tokenizer, jsonl, marked

# Only the last turn keeps its reasoning, and gets an empty block if it has none.
REASONING = (
    "{% for m in messages %}<s>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] | trim }}</t>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# The system message moves into the last user turn, and there is no generation prompt.
MOVING_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content + ': ' if loop.revindex <= 2 }}{{ m.content }}]"
    "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)
# A call replaces the content and ends with its own token, and a result needs a call before it.
TOOLS = (
    "{% if tools %}tools: {{ tools[0].name }}\n{% endif %}{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}{{ call.name }}<bos>{{ call.arguments | tojson }}"
    "<call>{% elif m.role == 'tool' %}{{ loop.previtem.tool_calls[0].function.name }}={{ m.content }}</t>"
    "{% else %}{{ m.content }}</t>{% endif %}{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.fixture
def prepare_chat(write, prepare):
    def prepare_chat(messages, template=CHATML, extra=None, **settings):
        path = write("a.jsonl", jsonl({"turns": messages} | (extra or {})))
        return prepare(path, messages="turns", tokenizer=byte_tokenizer(template), **settings).train

    return prepare_chat


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            CHATML,
            [{"role": "system", "content": "S"}, *turns("a", "a", "assistant", "é字", "bye")],
            "<s>system\nS</t>\n<s>user\na</t>\n<s>assistant\n«a</t>»\n<s>user\nassistant</t>\n"
            "<s>assistant\n«é字</t>»\n<s>user\nbye</t>\n",
        ),
        (
            CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"),
            turns("q", "  a \n"),
            "<s>user\nq</t>\n<s>assistant\n«a</t>»\n",
        ),
        (
            REASONING,
            turns("q", "<think>lost</think> a", "r", "<think>kept</think> b"),
            "<s>user\nq</t>\n<s>assistant\n«a</t>»\n<s>user\nr</t>\n<s>assistant\n«<think>kept</think>b</t>»\n",
        ),
        (REASONING, turns("q", "a"), "<s>user\nq</t>\n<s>assistant\n«<think></think>a</t>»\n"),
        (MOVING_SYSTEM, [{"role": "system", "content": "S"}, *turns(*"qarb")], "[q]«a<eos>»[S: r]«b<eos>»"),
        (
            "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}",
            turns(*"qarb"),
            "<s>user: q\n<s>assistant: «a\n»<s>user: r\n<s>assistant: «b\n»",
        ),
    ],
    ids=["plain", "trimming", "reasoning", "empty reasoning", "moving system", "no end token"],
)
def test_only_assistant_turns_are_targets(prepare_chat, template, messages, expected):
    assert marked(prepare_chat(messages, template)) == [expected]


def test_a_turn_of_weight_zero_is_only_context(prepare_chat):
    question, wrong, again, right = turns("q", "wrong", "again", "right")
    assert marked(prepare_chat([question, wrong | {"weight": 0}, again, right | {"weight": 1}])) == [
        "<s>user\nq</t>\n<s>assistant\nwrong</t>\n<s>user\nagain</t>\n<s>assistant\n«right</t>»\n"
    ]


_CHATML = ChatTemplate(byte_tokenizer(CHATML), "t")
_CONTENT = st.lists(st.sampled_from(["a", " ", "\n", "</t>", "<s>assistant\n", "字"]), max_size=5).map("".join)


@given(st.lists(_CONTENT.filter(str.strip), min_size=2, max_size=7))
def test_turns_are_found_whatever_they_contain(contents):
    chat = Chat("t", turns(*contents))
    text = _CHATML.render(chat)
    found = [text[start:end] for start, end in _CHATML.assistant_spans(chat, text)]
    assert found == [content + "</t>" for content in contents[1::2]]


def test_tool_calls_reach_the_template_and_are_targets(prepare_chat):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    messages = [*turns("q"), call, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "two"}]
    assert marked(prepare_chat(messages, TOOLS, {"tools": [{"name": "f"}]})) == [
        'tools: f\n<s>user\nq</t><s>assistant\n«f<bos>{"x": 1}<call>»<s>tool\nf=2</t><s>assistant\n«two</t>»'
    ]


@pytest.mark.parametrize("today", [datetime(2031, 5, 6), datetime(2040, 11, 30)])
def test_tokens_do_not_change_with_the_date(prepare_chat, monkeypatch, today):
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: today}))
    template = "{% if strftime_now is defined %}{{ strftime_now('%B %d, %Y') }}{% endif %}" + CHATML
    assert byte_tokenizer(template).apply_chat_template(turns("q"), tokenize=False).startswith(f"{today:%B %d, %Y}")
    assert marked(prepare_chat(turns("q", "a"), template)) == [
        "January 01, 2025<s>user\nq</t>\n<s>assistant\n«a</t>»\n"
    ]


def test_other_spellings_of_a_chat(prepare_chat):
    expected = ["<s>user\nq</t>\n<s>assistant\n«a</t>»\n"]
    sharegpt = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    roles = {"human": "user", "gpt": "assistant"}
    assert marked(prepare_chat(sharegpt, role_key="from", content_key="value", roles=roles)) == expected
    assert marked(prepare_chat(json.dumps(turns("q", "a")))) == expected
    assert marked(prepare_chat(turns("q", [{"type": "text", "text": "a"}]))) == expected


def test_a_long_chat_is_truncated(prepare_chat):
    store = prepare_chat(turns("q", "a", "r", "long", "s", "lost"), seq_len=45)
    assert marked(store) == ["<s>user\nq</t>\n<s>assistant\n«a</t>»\n<s>user\nr</t>\n<s>assistant\n«lo»"]
    assert store.num_truncated == 1


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        (turns("q"), {}, "none of the 1 records"),
        ([], {}, "none of the 1 records"),
        (turns("q", " "), {}, "none of the 1 records"),
        ([{"role": "gpt", "content": "a"}], {}, r"line 1, message 1: unknown role 'gpt'.*'roles'"),
        ([{"from": "user", "value": "a"}], {}, r"no key 'role'; found 'from', 'value'.*'role_key'"),
        ([{"role": "user", "value": "a"}], {}, r"no key 'content'.*'content_key'"),
        (turns("q", None), {}, "message 2: found null"),
        (turns([{"type": "image"}], "a"), {}, r"message 1: found \[\{'type': 'image'"),
        ("hello", {}, "line 1: found 'hello' in column 'turns'"),
        (turns("q", "a"), {"template": None}, "the tokenizer has none.* chat_template.jinja"),
        (turns("q", "a"), {"chat": False}, "'chat: false'"),
        (
            turns("q", "a"),
            {"template": "{{ raise_exception('no q') if messages[0].content == 'q' }}"},
            r"line 1: .*no q",
        ),
    ],
)
def test_chat_mistakes(prepare_chat, messages, settings, message):
    with pytest.raises(UserError, match=message):
        prepare_chat(messages, **settings)
