import json
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from polymoe.config import ModelConfig
from polymoe.data import Example, Sample
from polymoe.data.batch import collate
from polymoe.data.chat import Chat, ChatTemplate
from polymoe.data.chat.rendering import Renderer
from polymoe.errors import UserError
from polymoe.models.architecture import load_tokenizer
from tests.helpers.texts import CHATML, NO_END, PAIR, byte_tokenizer, jsonl, marked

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
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            turns(*"qarb"),
            "user: q\nassistant:« a\nu»ser: r\nassistant:« b\n<eos>»",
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
_PARTS = ["a", " ", "\n", "assistant\n", "<b>", "字", '"', "\\"]
_CONTENT = st.lists(st.sampled_from(_PARTS), max_size=5).map("".join)


@given(st.lists(st.tuples(_CONTENT, _CONTENT.filter(str.strip)), min_size=1, max_size=4))
def test_turns_are_found_whatever_they_contain(rounds):
    transcript = _CHATML.transcribe(Chat("t", turns(*sum(rounds, ()))))
    found = [transcript.prompt[start:end] + stop for start, end, stop in transcript.earlier]
    assert [*found, transcript.written] == [answer + "</t>" for _, answer in rounds]


def test_a_chat_is_rendered_as_often_however_long_it_is(monkeypatch):
    rendered, render = [], Renderer.render
    _CHATML.transcribe(Chat("t", turns("q", "a")))
    monkeypatch.setattr(Renderer, "render", lambda *given, **more: rendered.append(1) or render(*given, **more))
    assert len(_CHATML.transcribe(Chat("t", turns(*"qa" * 500))).earlier) == 499
    assert len(rendered) == 3


# As gpt-oss's: reasoning is a message of its own, and only the last turn has the stop token.
TWO_HEADERS = (
    "{% for m in messages %}{% if m.thinking and loop.last %}<s>assistant<bos>notes:{{ m.thinking }}</t>{% endif %}"
    "<s>{{ m.role }}<bos>reply:{{ m.content }}{{ '<eos>' if loop.last and m.role == 'assistant' else '</t>' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant{% endif %}"
)
NO_HEADER = (
    "{% for m in messages %}{% if m.role != 'assistant' %}[{{ m.content }}]{% elif m.tool_calls %}<call>name="
    "{{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}<eos>"
    "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)
WITH_CALLS = CHATML.replace(
    "</t>", "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}</t>"
)
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
RESULT = {"role": "tool", "content": "2"}
TOOL_CHAT = [*turns("q"), CALL, RESULT, {"role": "assistant", "content": "two"}]


def reasoned(content, reasoning):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def taught(store):
    """As `marked`, but with the token that the model is to write at each target."""
    return marked([Example(example.labels, example.is_target) for example in store])


@pytest.mark.parametrize(
    ("messages", "stops", "expected"),
    [
        (turns(*"qarb"), [2, 4], "<s>q<bos>«a<s>»r<bos>«b<s>»"),
        (TOOL_CHAT, [2, 4], '<s>q<bos>«f{"x": 1}<call>»2<bos>«two<s>»'),
        (TOOL_CHAT[:2], [2, 4], '<s>q<bos>«f{"x": 1}<call>»'),
        ([*turns(*"qa"), {"role": "system", "content": "S"}, *turns(*"rb")], [2], "<s>q<bos>«a<s>»S<s>r<bos>«b<s>»"),
        (turns(*"qarb"), [], "<s>q<bos>«a<eos>»r<bos>«b<eos>»"),
    ],
)
def test_a_model_without_an_end_of_turn_learns_the_token_that_stops_it(prepare_chat, messages, stops, expected):
    assert taught(prepare_chat(messages, NO_END, stop_tokens=stops)) == [expected]


def test_reasoning_under_a_header_of_its_own_is_a_target_and_every_turn_learns_to_stop(prepare_chat):
    store = prepare_chat([*turns("q"), reasoned("a", "lost"), *turns("r"), reasoned("b", "kept")], TWO_HEADERS)
    start, end = "<s>user<bos>reply:q</t><s>assistant«<bos>reply:a", "»<s>user<bos>reply:r</t><s>assistant"
    end += "«<bos>notes:kept</t><s>assistant<bos>reply:b<eos>»"
    assert (marked(store), taught(store)) == ([f"{start}</t>{end}"], [f"{start}<eos>{end}"])
    assert (store.num_unseen_reasoning, store.end_tokens) == (1, {0})
    labels = collate([[Sample(0, 0, store[0])]]).labels
    assert (labels == 0).sum() == 2


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reasoned("a", "why"), "why</think>a"),
        (turns("q", "<think>why</think> a")[1], "why</think>a"),
        (turns("q", "a")[1], "</think>a"),
    ],
)
def test_a_block_that_the_generation_prompt_opens_is_filled_and_closed(prepare_chat, answer, expected):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace("\n{% endif", "\n<think>{% endif")
    assert marked(prepare_chat([*turns("q"), answer], template)) == [
        f"<s>user\nq</t>\n<s>assistant\n<think>«{expected}</t>»\n"
    ]


def test_the_choice_to_call_a_tool_is_a_target(prepare_chat):
    assert marked(prepare_chat(TOOL_CHAT, NO_HEADER)) == ['[q]«<call>name=f {"x": 1}<eos>»[2]«two<eos>»']


def test_a_token_that_stands_between_two_calls_is_no_stop(prepare_chat):
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{% for c in m.tool_calls or [] %}{{ c.function.name }} "
        "{{ c.function.arguments | tojson }}<call>{% else %}{{ m.content }}</t>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    assert marked(prepare_chat(TOOL_CHAT[:2], template)) == ['<s>user\nq</t><s>assistant\n«f {"x": 1}<call><eos>»']


def test_turns_after_a_text_with_a_call_are_no_targets_where_eos_ends_the_chat(prepare_chat):
    template = WITH_CALLS.replace("{% endif %}", "{% else %}<eos>{% endif %}")
    assert marked(prepare_chat([*turns("q"), CALL | {"content": "so "}, RESULT, *turns(*"rb")], template)) == [
        '<s>user\nq</t>\n<s>assistant\n«so f {"x": 1}</t>»\n<s>tool\n2</t>\n'
        "<s>user\nr</t>\n<s>assistant\n«b</t>»\n<eos>"
    ]


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x":1}'])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"x": 1}'),
        ("{{ '' + c.function.arguments }}", '{"x": 1}'),
        ("{{ c.function.arguments }}", '{"x": 1}'),
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}", "x=1"),
    ],
)
def test_arguments_give_the_same_tokens_as_text_and_as_an_object(prepare_chat, arguments, written, expected):
    template = WITH_CALLS.replace("{{ c.function.arguments | tojson }}", written)
    call = CALL | {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert marked(prepare_chat([*turns("q"), call], template)) == [
        f"<s>user\nq</t>\n<s>assistant\n«f {expected}</t>»\n"
    ]


def test_a_template_that_calls_by_name_only_is_followed_and_named(prepare_chat, caplog):
    template = WITH_CALLS.replace(" {{ c.function.arguments | tojson }}", "")
    assert marked(prepare_chat(TOOL_CHAT[:2], template)) == ["<s>user\nq</t>\n<s>assistant\n«f</t>»\n"]
    assert "message 2: the chat template calls tools by name only" in caplog.text


def only(*roles):
    return CHATML.replace("in messages", f"in messages if m.role in {list(roles)}")


@pytest.mark.parametrize(
    ("template", "messages", "extra", "message"),
    [
        (CHATML, TOOL_CHAT, {}, "message 2: .* leaves out tool calls.* Write the call into the content"),
        (NO_HEADER, [*turns("q"), CALL | {"tool_calls": CALL["tool_calls"] * 2}], {}, "a tool call of the 2"),
        (NO_HEADER, [*turns("q"), CALL | {"content": "so"}, *TOOL_CHAT[2:]], {}, "2: .* the text beside"),
        (WITH_CALLS.replace("arguments | tojson", "arguments.code"), TOOL_CHAT, {}, "2: .* or their arguments"),
        (NO_HEADER, turns(*"qa"), {"tools": [{"name": "f"}]}, "leaves out the 'tools'"),
        (only("user", "assistant"), turns(*"qa"), {"system": "user"}, "1: .* this system message. Move it"),
        (only("user", "assistant"), [{"role": "developer", "content": "D"}, *turns(*"qa")], {}, "{developer: system}"),
        (
            WITH_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
            TOOL_CHAT,
            {},
            "3: .* this tool message",
        ),
        (CHATML, [*turns("q"), reasoned("a", "user")], {}, "2: .* this turn's reasoning"),
        (CHATML, [*turns("q"), reasoned("a", "why"), *turns(*"rb")], {}, "2: .* this turn's reasoning"),
        (CHATML.replace("m.content", "m.content.split('</why>')[-1]"), turns("q", "<why>x</why>a"), {}, "the start of"),
    ],
)
def test_what_the_template_leaves_out_is_refused_by_name(prepare_chat, template, messages, extra, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        prepare_chat(messages, template, extra)


def test_a_loss_is_noticed_after_records_that_came_through(write, prepare):
    path = write("a.jsonl", jsonl(*({"messages": turns("q", text)} for text in ("a", "b", "<why>x</why>c"))))
    with pytest.raises(UserError, match=r"line 3, message 2: .* leaves out the start"):
        prepare(path, tokenizer=byte_tokenizer(CHATML.replace("m.content", "m.content.split('</why>')[-1]")))


def test_the_last_turn_follows_the_generation_prompt(prepare_chat):
    """Here that also has the system message, which the finished chat lacks."""
    system = "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    template = only("user", "assistant").replace("{{ m.content", system + "{{ m.content")
    template = template.replace("\n{% endif", "\n<why>no</why>{% endif")
    assert marked(prepare_chat(turns(*"qarb"), template, {"system": "S:"})) == [
        "<s>user\nq</t>\n<s>assistant\n«a</t>»\n<s>user\nS:r</t>\n<s>assistant\n<why>no</why>«b</t>»\n"
    ]


def test_thinking_is_switched_on_for_reasoning_and_by_the_record(prepare_chat):
    template = CHATML.replace("{{ m.content", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content")
    template = template.replace("\n{% endif", "\n{{ '(' if enable_thinking else '()' }}{% endif")
    start, thought = "<s>user\nq</t>\n<s>assistant\n", [*turns("q"), reasoned("a", "why")]
    on, off = ({"chat_template_kwargs": {"enable_thinking": switch}} for switch in (True, False))
    assert marked(prepare_chat(turns(*"qa"), template)) == [f"{start}()«a</t>»\n"]
    assert marked(prepare_chat(thought, template)) == [f"{start}(«why)a</t>»\n"]
    assert marked(prepare_chat(turns(*"qa"), template, on)) == [f"{start}(«)a</t>»\n"]
    with pytest.raises(UserError, match="generation prompt rules that out"):
        prepare_chat(thought, template, off)
    with pytest.raises(UserError, match="may not set 'chat_template'"):
        prepare_chat(thought, template, {"chat_template_kwargs": {"chat_template": "x"}})


def test_no_token_joins_the_prompt_to_the_answer(write, prepare):
    tokenizer = byte_tokenizer(CHATML)
    tokenizer = tokenizer.train_new_from_iterator(["\n\n"] * 9, len(tokenizer) + 1)
    example = prepare(write("a.jsonl", jsonl({"messages": turns("q", "\n\na")})), tokenizer=tokenizer).train[0]
    prompt = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True)["input_ids"]
    assert tokenizer.tokenize("assistant\n\n\na")[-3:] == ["ĊĊ", "Ċ", "a"]
    assert example.tokens[: example.is_target.argmax()].tolist() == prompt
    assert tokenizer.decode(example.tokens[example.is_target]) == "\n\na</t>"


def test_a_chat_may_start_with_an_answer(prepare_chat):
    assert marked(prepare_chat(turns(*"qar")[1:])) == ["<s>assistant\n«a</t>»\n<s>user\nr</t>\n"]
    assert marked(prepare_chat(turns(*"qarb")[1:])) == [
        "<s>assistant\n«a</t>»\n<s>user\nr</t>\n<s>assistant\n«b</t>»\n"
    ]


def test_a_mistral_tokenizer_gives_a_pair_its_chat_format(write, prepare, tmp_path):
    tekken = json.loads((Path(find_spec("mistral_common").origin).parent / "data/tekken_240911.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:256]
    tekken["config"] |= {"num_vocab_tokens": 256, "default_vocab_size": 1256}
    write("tekken.json", json.dumps(tekken))
    write("config.json", json.dumps({"model_type": "mixtral"}))
    tokenizer = load_tokenizer(ModelConfig(path=str(tmp_path)))
    example = prepare(write("a.jsonl", jsonl({"q": "Sky?", "a": "blue"})), tokenizer=tokenizer, **PAIR).train[0]
    assert tokenizer.decode(example.tokens) == "<s>[INST]Sky?[/INST]blue</s>"
    assert tokenizer.decode(example.tokens[example.is_target]) == "blue</s>"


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
        ([{"role": "agent", "content": "a"}], {}, r"line 1, message 1: unknown role 'agent'.*'roles'"),
        ([{"who": "user", "value": "a"}], {}, r"no key 'role'; found 'who', 'value'.*'role_key'"),
        ([{"role": "user", "says": "a"}], {}, r"no key 'content'.*'content_key'"),
        (turns("q", None), {}, "message 2: found null"),
        (turns([{"type": "image"}], "a"), {}, r"message 1: found the part \{'type': 'image'"),
        ("hello", {}, "line 1: found 'hello' in column 'turns'"),
        (turns("q", "a"), {"template": None}, "the tokenizer has none.* chat_template.jinja"),
        (turns("q", "a"), {"chat": False}, "'chat: false'"),
        (
            turns("q", "a"),
            {"template": "{{ raise_exception('no q') if messages[0].content == 'q' }}" + CHATML},
            r"line 1: .*no q",
        ),
    ],
)
def test_chat_mistakes(prepare_chat, messages, settings, message):
    with pytest.raises(UserError, match=message):
        prepare_chat(messages, **settings)
