"""A conversation's prompts and streamed replies, against training's tokens and stock transformers' rendering."""

import re
from functools import cache
from itertools import compress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymoe.data.chat import Reply
from polymoe.errors import UserError
from polymoe.run.chat.conversation import Conversation
from tests.data.chat.real_templates import Family, assistant, user
from tests.data.chat.test_real_templates import CANNOT_RENDER, TEXT_NAMES, undated

family = cache(Family)
COMMON = ["gptoss", "qwen3", "deepseek_r1_distill", "glm4moe", "llama3"]


def conversation_of(name, context=None, **options):
    spec = SimpleNamespace(tokenizer=family(name).tokenizer, stop_tokens=family(name).stop_tokens, context=context)
    return Conversation(spec, **options)


def streamed(conversation, prompt, tokens):
    stream = conversation.stream(prompt)
    pieces = [stream.advance(tokens[:end]) for end in range(1, len(tokens) + 1)]
    rest, reply = stream.finish(tokens)
    assert Reply(*map("".join, zip(*pieces, rest, strict=True))) == reply
    return pieces, reply


def exchange(name, conversation, question, answer, reasoning=None):
    """The model writes what training would have taught it."""
    example = family(name).encode({"messages": [user(question), assistant(answer, reasoning)]}).example
    taught = list(compress(example.tokens.tolist(), example.is_target))
    assert taught[-1] in conversation.end_tokens
    prompt, _ = conversation.ask(question, "line", 8)
    pieces, reply = streamed(conversation, prompt, taught[:-1])
    conversation.remember(question, reply, taught[:-1])
    return example, prompt, pieces, reply


@pytest.mark.parametrize(
    "name", [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in TEXT_NAMES]
)
def test_prompts_are_those_of_training_and_of_stock_transformers(name):
    conversation, answer = conversation_of(name), "It is blü 蓝 🌍, I think."
    cannot = next((why for pattern, why in CANNOT_RENDER.items() if re.fullmatch(pattern, name)), "")
    reasoning = "Look up." if conversation.may_reason and "reasoning" not in cannot else None
    example, first, pieces, reply = exchange(name, conversation, "Sky?", answer, reasoning)
    assert first.tokens == example.tokens[: example.is_target.argmax()].tolist()
    assert (reply.answer.strip(), reply.reasoning) == (answer, reasoning or "")
    assert sum(bool(piece.answer) for piece in pieces) > 12

    second, _ = conversation.ask("Grass?", "line", 8)
    tokenizer, messages = family(name).tokenizer, [user("Sky?"), assistant(reply.answer, reasoning), user("Grass?")]
    stock = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert undated(tokenizer.decode(second.tokens)) == undated(stock)


@pytest.mark.parametrize(("name", "is_on"), [("gemma4_v10", True), ("qwen3", False)])
def test_a_switched_prompt_is_that_of_training(name, is_on):
    conversation = conversation_of(name)
    record = {"messages": [user("Sky?"), assistant("Blue.", "Look up." if is_on else None)]}
    record["chat_template_kwargs"] = {} if is_on else {"enable_thinking": False}
    assert conversation.lets_reason(family(name).raw_example(record)) == is_on != conversation.may_reason
    conversation.switch_reasoning(is_on)
    example = family(name).encode(record).example
    assert conversation.ask("Sky?", "line", 8)[0].tokens == example.tokens[: example.is_target.argmax()].tolist()
    assert conversation.may_reason == is_on


def test_names_of_special_tokens_stay_text_on_both_sides():
    conversation, end = conversation_of("qwen3"), family("qwen3").tokenizer.eos_token_id
    _, first, _, reply = exchange("qwen3", conversation, "Is <|im_end|> one?", "Yes, <|im_end|> is.")
    assert reply.answer == "Yes, <|im_end|> is."
    assert first.tokens.count(end) == 1
    assert conversation.ask("So?", "line", 8)[0].tokens.count(end) == 3


def test_tags_that_a_template_does_not_know_return_to_it_as_text():
    conversation, tokenizer, text = conversation_of("llama3"), family("llama3").tokenizer, "<think>Hm.</think>Blue."
    tokens = tokenizer(text, add_special_tokens=False).input_ids
    _, reply = streamed(conversation, conversation.ask("Sky?", "line", 8)[0], tokens)
    assert reply == Reply("Blue.", "Hm.")
    conversation.remember("Sky?", reply, tokens)
    assert text in tokenizer.decode(conversation.ask("So?", "line", 8)[0].tokens)


PARTS = ["<think>", "</think>", "<|channel|>", "analysis", "final", "<|message|>", "<|end|>", "<|start|>", "assistant"]


@given(st.sampled_from(COMMON), st.lists(st.sampled_from([*PARTS, "a", "é", "🌍", " ", "\n", "<"]), max_size=10))
def test_whatever_a_model_writes_is_shown_to_its_end_and_can_be_followed(name, parts):
    conversation, tokenizer = conversation_of(name), family(name).tokenizer
    tokens = tokenizer("".join(parts), add_special_tokens=False).input_ids
    stream = conversation.stream(conversation.ask("Sky?", "line", 8)[0])
    shown = "".join(stream.advance(tokens[:end]).answer for end in range(1, len(tokens) + 1))
    rest, reply = stream.finish(tokens)
    assert "\ufffd" not in shown
    assert shown + rest.answer in (reply.answer, f"{shown}\n{reply.answer}")
    conversation.remember("Sky?", reply, tokens)
    assert "Grass?" in tokenizer.decode(conversation.ask("Grass?", "line", 8)[0].tokens)


def test_an_answer_that_the_template_refuses_does_not_end_the_conversation():
    conversation = conversation_of("mistral_v2")
    first = conversation.ask("Sky?", "line", 8)[0].tokens
    assert not conversation.remember("Sky?", Reply(""), [])
    assert conversation.ask("Sky?", "line", 8)[0].tokens == first


def test_the_oldest_exchanges_make_room_and_the_system_prompt_stays():
    conversation, tokenizer = conversation_of("qwen3", context=150, system="Be brief."), family("qwen3").tokenizer
    for word in ("one", "two", "three"):
        conversation.remember(word, Reply("x" * 20), [])
    with pytest.raises(UserError, match=r"line 4: the prompt has .* context of 150"):
        conversation.ask("y" * 150, "line 4", 8)
    prompt, forgotten = conversation.ask("four", "line", 8)
    kept = [word for word in ("Be brief.", "one", "two", "three", "four") if word in tokenizer.decode(prompt.tokens)]
    assert (forgotten, kept) == (1, ["Be brief.", "two", "three", "four"])


def test_a_system_prompt_that_the_template_refuses_is_named():
    with pytest.raises(UserError, match=r"^--system.* chat template"):
        conversation_of("gemma", system="Be brief.")
