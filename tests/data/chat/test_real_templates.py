"""Every chat template that trl ships, against stock transformers and against the template's `_training` twin."""

import re
from functools import cache
from itertools import compress

import pytest

from polymoe.errors import UserError
from tests.data.chat.real_templates import CHATS, FOLDER, NAILS, NAMES, SEVEN, Family, assistant, user

FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")  # they take no plain text
TEXT_NAMES = [name for name in NAMES if name not in FOR_IMAGES]
THINKING = {"enable_thinking": True, "thinking": True}
# Why a template of a family that people fine-tune may refuse a chat. It must take all the others.
CANNOT_RENDER = {
    r"qwen3(_v2|_[568].*|_thinking.*|_instruct_2507_v2)?|glm.*|nemotron.*|deepseekv4.*|mistral_(large|medium).*": "",
    r"gemma4_v(5|10)": "",
    r"gemma4(_v[34789])?": "reasoning in an answer",
    r"gemma4_v[26]|qwen3_(coder.*|instruct_2507|vl)": "reasoning",
    r"gptoss": "a second call",
    r"deepseekv3(_v[56])?": "tools",
    r"deepseekv3_v[24]": "tools|reasoning",
    r"deepseek_r1_distill": "tools|calls",
    r"deepseek_r1_distill_v2|deepseekv3_v3|mistral(_v2)?": "tools|calls|reasoning",
    r"mistral_v3": "tools|calls|reasoning|system",
}

family = cache(Family)


@cache
def outcome(name, kind):
    try:
        return family(name).encode(CHATS[kind])
    except UserError as refusal:
        return refusal


def features(chat):
    messages = chat["messages"]
    has = {
        "tools": "tools" in chat,
        "system": messages[0]["role"] == "system",
        "calls": any("tool_calls" in message for message in messages),
        "a second call": any(len(message.get("tool_calls", ())) > 1 for message in messages),
        "reasoning": any("thinking" in message for message in messages),
        "reasoning in an answer": "thinking" in messages[-1],
    }
    return {name for name in has if has[name]}


def stock(name, chat, end, **options):
    """Empty if the template refuses, as some do for arguments that are an object, or a result without an id."""
    try:
        tokenizer = family(name).tokenizer
        return tokenizer.apply_chat_template(chat["messages"][:end], chat.get("tools"), tokenize=False, **options)
    except Exception:
        return ""


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}|\b[A-Z]\w+day, \w+ \d+, \d{4}", "DATE", text)


def words_of(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [message["content"], *(word for call in calls for word in (call["name"], call["arguments"]["item"]))]


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_targets_are_what_the_model_must_write_or_the_refusal_names_the_cause(name):
    allowed = next((why for pattern, why in CANNOT_RENDER.items() if re.fullmatch(pattern, name)), None)
    assert allowed is not None or not re.match("qwen3|gptoss|glm|deepseek|gemma4|nemotron|mistral", name)
    for kind, chat in CHATS.items():
        if isinstance(result := outcome(name, kind), UserError):
            assert re.search(r"chat template (leaves out \w+|refuses this conversation \(.+\))", str(result), re.S)
            assert features(chat) & (features(chat) if allowed is None else set(allowed.split("|"))), (kind, result)
        else:
            check_targets(name, chat, result)
            check_reply(name, chat)


def check_targets(name, chat, encoded):
    messages, turns = chat["messages"], family(name).turns(encoded.example)
    answers = [message for message in messages if message["role"] == "assistant"]
    written, text = "".join(run for _, run in turns), family(name).tokenizer.decode(encoded.example.tokens)
    assert all(run.endswith(tuple(family(name).stops)) for _, run in turns)
    assert not any(stop in run[:-1] for _, run in turns for stop in family(name).stops)
    assert len(turns) == len(answers)
    for message in messages:
        if message["role"] != "assistant":
            assert message["content"] in text
            assert message["content"] not in written
    unseen = [m for m in answers if not all(word in written for word in [m.get("thinking", ""), *words_of(m)])]
    assert len(unseen) == encoded.unseen_reasoning
    assert answers[-1] not in unseen
    assert all(word in written for m in unseen for word in words_of(m)["tool_calls" in m :])

    # The last answer follows the very prompt that inference gives, with thinking on only for reasoning.
    modes = [{}, THINKING] if "reasoning" in features(chat) else [{}]
    prompts = [undated(stock(name, chat, -1, add_generation_prompt=True, **mode)) for mode in modes]
    before, run = undated(turns[-1][0]), turns[-1][1]
    assert before in prompts or not prompts[0] or "a second call" in features(chat)
    if "reasoning" not in features(chat) and (whole := undated(stock(name, chat, None))).startswith(before):
        rest = whole.removeprefix(before)
        assert rest.startswith(run) or run in [rest + stop for stop in family(name).stops]


def check_reply(name, chat):
    """What a perfect model writes is taken apart into the last turn's answer and reasoning."""
    transcript, last = (
        family(name).encoder.template.transcribe(family(name).raw_example(chat).content),
        chat["messages"][-1],
    )
    reply = transcript.reply_format.read(transcript.written.removesuffix(transcript.stop))
    answer = family(name).encoder.chat_codec.plain(reply.answer).strip()
    assert "nails" in answer if "tool_calls" in last else answer == last["content"]
    assert reply.reasoning == last.get("thinking", "")
    if "thinking" in last:
        assert transcript.reply_format.read(transcript.written.partition(last["thinking"])[0] + "Hm").answer == ""


CALL, MORE = assistant("", None, NAILS), [user("Sky?"), assistant("blue")]
GEMMA_CALL = '<|tool_call>call:stock{item:<|"|>nails<|"|>}<tool_call|><|tool_response>'
V3_CALL = '<｜tool▁call▁begin｜>function<｜tool▁sep｜>stock\n```json\n{"item": "nails"}\n```<｜tool▁call▁end｜>'


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("gemma4", [assistant("Wait.", None, NAILS), SEVEN, assistant("7")], [GEMMA_CALL, "7<turn|>"]),
        (
            "gemma4_v10",
            [assistant("7", None, NAILS) | {"tool_responses": [{"name": "stock", "response": {"n": 7}}]}, *MORE],
            [GEMMA_CALL, "7<turn|>", "blue<turn|>"],
        ),
        ("mistral_large_4", [assistant("a"), assistant("b")], ["a\n\nb</s>"]),
        ("mistral_large_4", [CALL, assistant("c")], ['\n\nc[TOOL_CALLS]stock[ARGS]{"item": "nails"}</s>']),
        ("mistral_large_4", [assistant("a"), assistant("b"), *MORE], ["a\n\nb</s>", "blue</s>"]),
        ("glm5_2", [assistant("a"), assistant("b")], ["</think>a<|user|>", "</think>b<|user|>"]),
        (
            "deepseekv4_1_flash",
            [assistant("w") | {"weight": 0}, assistant("b"), *MORE],
            ["b<｜end▁of▁sentence｜>", "</think>blue<｜end▁of▁sentence｜>"],
        ),
        ("qwen2", [assistant(""), user(""), assistant("b"), *MORE], ["b<|im_end|>", "blue<|im_end|>"]),
        ("deepseek_r1_distill", [assistant("why\n</think>\n\nb")], ["why\n</think>\n\nb<｜end▁of▁sentence｜>"]),
        ("qwen3", [assistant("a"), user("r"), assistant("<think></think>")], ["<think>\n\n</think>\n\na<|im_end|>"]),
    ],
)
def test_unusual_chats(name, turns, expected):
    example = family(name).encode({"messages": [user("q"), *turns]}).example
    assert [run for _, run in family(name).turns(example)] == expected


def test_a_call_without_a_header_is_a_target_from_its_opener():
    example = family("deepseekv3").encode({"messages": [user("q"), CALL, SEVEN, CALL, SEVEN, assistant("7")]}).example
    assert [V3_CALL in run for _, run in family("deepseekv3").turns(example)] == [True, True, False]


def without_known_differences(name, targets):
    """A twin marks the line end or EOS after the stop, has the history's end token in place of the stop, and writes
    empty reasoning blocks in its own way. diffusion_gemma's generation prompt lacks a header after a tool's result."""
    ends = "|".join(map(re.escape, [*family(name).stops, "<|end|>"]))
    return re.sub(rf"(?:{ends})+", "<stop>", re.sub(r"\s|</?think>|<\|turn>model", "", targets))


@pytest.mark.parametrize("name", [name for name in TEXT_NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_targets_are_those_that_the_training_twin_marks(name):
    tokenizer, twin = family(name).tokenizer, (FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8")
    for kind in ("plain", "multi-turn", "call"):
        if isinstance(result := outcome(name, kind), UserError) and kind == "call":
            continue
        ours = "".join(run for _, run in family(name).turns(result.example))
        options = {"chat_template": twin, "return_dict": True, "return_assistant_tokens_mask": True}
        marked = tokenizer.apply_chat_template(CHATS[kind]["messages"], **options)
        theirs = tokenizer.decode(list(compress(marked["input_ids"], marked["assistant_masks"])))
        assert without_known_differences(name, ours) == without_known_differences(name, theirs)


@pytest.mark.parametrize("name", FOR_IMAGES)
def test_a_template_for_images_is_refused(name):
    with pytest.raises(UserError, match=r"chat template (leaves out the text|refuses)"):
        Family(name).encode(CHATS["plain"])
