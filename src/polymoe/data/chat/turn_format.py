"""How a chat template opens and ends the assistant's turn, learnt from a few short chats, and how to read a reply."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from polymoe.data.chat import probes
from polymoe.data.chat.messages import TOOL_ROLES, Chat, Message, split_reasoning
from polymoe.data.chat.probes import ANSWER, CALL, NEXT_QUESTION, QUESTION, RESULT, WITH_REASONING, after
from polymoe.data.chat.rendering import Renderer
from polymoe.data.codec import AddedTokens
from polymoe.errors import UserError

# Two renderings are compared by whole tags and words, since <think> and </think> have nothing in common.
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_OPEN_TAG = re.compile(r"<(\w+)>(\s*)\Z")


class TurnOpening(NamedTuple):
    """It reaches from the end of the message before to the assistant's turn."""

    prompt: str  # at inference, through the generation prompt
    shared: str  # as much of that as an earlier turn has in the history


class TurnEnding(NamedTuple):
    stop: str  # the token that ends the model's generation
    is_rendered: bool  # whether the last turn's rendering has it
    closing: str  # between the turn's text and the stop
    # In the history, the stop's place is `offset` characters into the next `landmark`.
    landmark: str
    offset: int = 0
    after_stop: str = ""  # in the last turn's rendering
    unrendered: str = ""  # the end of `closing`, which only the next message brings


class ReasoningBlock(NamedTuple):
    opening: str  # without white space around it
    closing: str


class Reply(NamedTuple):
    answer: str
    reasoning: str = ""


class ReplyFormat(NamedTuple):
    """A model writes `before_reasoning`, its reasoning and `after_reasoning`, if it reasons. One of `before_answer`,
    the answer and `after_answer` follow. `before_reasoning` is empty where the generation prompt has that part."""

    before_reasoning: str = ""
    after_reasoning: str = ""
    before_answer: tuple[str, ...] = ()
    after_answer: str = ""
    header: str = ""  # the model writes this itself where the generation prompt lacks it

    def read(self, text: str) -> Reply:
        reasoning, answer = "", (text := text.removeprefix(self.header))
        if self.after_reasoning:
            thought, closed, rest = text.partition(self.after_reasoning)
            # Reasoning that was cut short is no answer.
            if text.lstrip().startswith(self.before_reasoning) and (closed or not self._opens_answer(text)):
                reasoning, answer = thought.lstrip().removeprefix(self.before_reasoning).strip(), rest.lstrip()
        if opening := self._opens_answer(answer):
            answer = answer.lstrip().removeprefix(opening).lstrip()
        if self.after_answer:
            # A model that has not learnt to stop writes on after it.
            has_stopped = answer.rstrip().endswith(self.after_answer)
            answer = (answer.rpartition if has_stopped else answer.partition)(self.after_answer)[0]
        if not reasoning:
            reasoning, answer = split_reasoning(answer)
        return Reply(answer, reasoning)

    def _opens_answer(self, text: str) -> str:
        return max((words for words in self.before_answer if text.lstrip().startswith(words)), key=len, default="")


class TurnFormat:
    """It holds for one template with one set of variables."""

    def __init__(
        self, renderer: Renderer, tokens: AddedTokens, stops: frozenset[str], variables: Mapping[str, Any], key: str
    ) -> None:
        self._renderer, self._tokens, self._stops, self._key = renderer, tokens, stops, key
        self._chat = Chat(key, [], None, variables)
        prompt = renderer.render(self._chat._replace(messages=[QUESTION]), prompt=True)
        self._answered = renderer.render(self._chat._replace(messages=[QUESTION, ANSWER]))
        if probes.ASKED not in prompt or probes.ANSWERED not in self._answered:
            raise UserError(
                f"{key}: the tokenizer's chat template leaves out the text of a plain question or answer. Use a "
                "tokenizer whose template is for text, or write the format into 'prompt' and set 'chat: false'."
            )
        self._history = self._render(QUESTION, ANSWER, NEXT_QUESTION, prompt=True)
        self.after_user = _opening(prompt, self._history or self._answered, probes.ASKED)
        end_of_question = after(self._render(QUESTION), probes.ASKED)
        self.header = self.after_user.shared[shared_length(self.after_user.shared, end_of_question) :]
        next_question = after(self._history, probes.ANSWERED).partition(probes.ASKED_AGAIN)[0]
        self.text_ending = self._ending(after(self._answered, probes.ANSWERED), next_question, stops)

    @cached_property
    def after_tool(self) -> TurnOpening:
        history = self._render(QUESTION, CALL, RESULT, ANSWER, NEXT_QUESTION, prompt=True)
        return _opening(self._render(QUESTION, CALL, RESULT, prompt=True), history, probes.RETURNED)

    @cached_property
    def call_ending(self) -> TurnEnding:
        words = probes.FUNCTION, probes.VALUE
        last, with_result = self._render(QUESTION, CALL), self._render(QUESTION, CALL, RESULT, prompt=True)
        # From their first appearance, since the result's header may name the function again.
        in_history = min((with_result.partition(word)[2] for word in words), key=len).partition(probes.RETURNED)[0]
        # The tags that close a call end no turn if a second call may follow them, or if a text turn has no end token.
        closing, two_calls = after(last, *words), self._render(QUESTION, CALL | {"tool_calls": CALL["tool_calls"] * 2})
        between, second, _ = two_calls.partition(probes.VALUE)[2].partition(probes.FUNCTION)
        goes_on = bool(second) and between.startswith(closing) and self.header not in between
        stops = self._stops | {self.text_ending.stop}
        return self._ending(closing, in_history, stops, only_stops=goes_on or not self.text_ending.is_rendered)

    def opening(self, previous_role: str) -> TurnOpening:
        return self.after_tool if previous_role in TOOL_ROLES else self.after_user

    def ending(self, turn: list[Message]) -> TurnEnding:
        return self.call_ending if any("tool_calls" in message for message in turn) else self.text_ending

    @cached_property
    def joins_answers(self) -> bool:
        """Whether two answers in a row are one turn."""
        text = self._render(QUESTION, ANSWER, ANSWER | {"content": probes.ANSWERED_AGAIN})
        between, found, _ = after(text, probes.ANSWERED).partition(probes.ANSWERED_AGAIN)
        return bool(found) and not between.strip()

    @cached_property
    def structure(self) -> set[str]:
        """The added tokens that set the turns of a plain chat apart."""
        return set(self._tokens.names_in(self._history or self._answered)) | {self.text_ending.stop}

    @cached_property
    def reasoning_tags(self) -> set[str]:
        return set(self._tokens.names_in("".join(self.block or ()))) - self.structure

    def renders_reasoning(self, message: Message) -> bool:
        """Whether the template has a place for it in a last turn of this kind."""
        return bool(self._reasoned_call if "tool_calls" in message else self._reasoned_answer)

    @cached_property
    def renders_text_with_calls(self) -> bool:
        return probes.ANSWERED in self._render(QUESTION, CALL | {"content": probes.ANSWERED})

    @cached_property
    def block(self) -> ReasoningBlock | None:
        """What stands around reasoning: in the template's own rendering, or else as its generation prompt opens it."""
        if reasoned := self._reasoned_answer or self._reasoned_call:
            before, closing = reasoned.partition(probes.THOUGHT)[0], self._after_reasoning()
            opening = before[shared_length(before, self.after_user.shared) :].strip()
            # The tag may be in every turn's header.
            if not opening and (tag := _OPEN_TAG.search(before)) and f"</{tag[1]}>" in closing:
                opening = f"<{tag[1]}>"
            return ReasoningBlock(opening, closing)
        if tag := _OPEN_TAG.search(self.after_user.prompt[len(self.after_user.shared) :]):
            closing = f"</{tag[1]}>"
            if self._tokens.names_in(closing) or closing in self._renderer.source or tag[1] == "think":
                return ReasoningBlock(f"<{tag[1]}>", f"{tag[2]}{closing}{tag[2] * 2}")
        return None

    def _after_reasoning(self) -> str:
        """This text reaches to where an answer and a call begin to differ."""
        answer, call = (after(text, probes.THOUGHT) for text in (self._reasoned_answer, self._reasoned_call))
        if not answer:
            unreasoned = self._render(QUESTION, CALL)
            return next(call[:length] for length in range(len(call) + 1) if unreasoned.endswith(call[length:]))
        return answer[: shared_length(answer, call)] if call else answer.partition(probes.ANSWERED)[0]

    @cached_property
    def lets_reason(self) -> bool:
        """Whether reasoning can follow the generation prompt. It cannot if that closes an empty block."""
        prompt = self.after_user.prompt
        if reasoned := self._reasoned_answer or self._reasoned_call:
            return not prompt[shared_length(prompt, reasoned) :].strip()
        return self.block is not None

    def leaves_open(self, prompt: str) -> bool:
        block = self.block
        return block is not None and bool(block.opening) and prompt[-200:].rstrip().endswith(block.opening)

    def reply_format(self, prompt: str) -> ReplyFormat:
        if self.leaves_open(prompt):
            return self._reply_format._replace(before_reasoning="")
        has_header = self.header in prompt[-len(self.after_user.prompt) :]
        return self._reply_format if has_header else self._reply_format._replace(header=self.header)

    @cached_property
    def _reply_format(self) -> ReplyFormat:
        answered = after(self._answered, probes.ASKED)
        openings = [answered[shared_length(answered, self.after_user.prompt) :]]
        block = self.block if self.block and self.lets_reason else ReasoningBlock("", "")
        if block.closing:
            openings.append(after(self._reasoned_answer, probes.THOUGHT).removeprefix(block.closing))
        before_answer = tuple(filter(None, (text.partition(probes.ANSWERED)[0].strip() for text in openings)))
        return ReplyFormat(block.opening, block.closing.strip(), before_answer, self.text_ending.closing.strip())

    @cached_property
    def _reasoned_answer(self) -> str:
        return self._reasoned(ANSWER)

    @cached_property
    def _reasoned_call(self) -> str:
        return self._reasoned(CALL) if self._renderer.renders_calls else ""

    def _reasoned(self, message: Message) -> str:
        """Returns the rendering from the end of the question on, or nothing if it lacks the reasoning."""
        text = after(self._render(QUESTION, message | WITH_REASONING), probes.ASKED)
        return text if probes.THOUGHT in text else ""

    def _render(self, *messages: Message, prompt: bool = False) -> str:
        needs_tools = any("tool_calls" in message for message in messages) and self._renderer.renders_tools
        chat = self._chat._replace(messages=list(messages), tools=probes.TOOLS if needs_tools else None)
        return self._renderer.attempt(chat, prompt=prompt)

    def _ending(self, last: str, in_history: str, stops: frozenset[str], only_stops: bool = False) -> TurnEnding:
        """`last` follows a turn's text if it is the last, and `in_history` if another message comes after it."""
        shared = last[: shared_length(last, in_history)] if in_history else last
        only_last, following = last[len(shared) :], in_history[len(shared) :]
        landmark = next(iter(self._tokens.names_in(following)), "")
        place = (landmark, 0) if landmark and following.startswith(landmark) else (in_history, len(shared))

        stop = next((name for name in self._tokens.names_in(shared) if name in stops), None)
        # The model stops by opening the next message, as GLM does.
        if stop is None and not only_last and landmark in stops:
            before = following.partition(landmark)[0]
            return TurnEnding(landmark, False, last + before, landmark, unrendered=before)
        special = [] if only_stops else [name for name in self._tokens.names_in(shared) if name in self._tokens.special]
        if stop is None and special:
            # A base model's generation config lacks the end token. After that may come an EOS, or another header.
            stop = special[0] if only_last else special[-1]
        if stop is not None:
            closing, _, after_stop = last.partition(stop)
            return TurnEnding(stop, True, closing, stop, after_stop=after_stop)
        # The last turn has an end token of its own, as in gpt-oss.
        if ends := [name for name in self._tokens.names_in(only_last) if name in stops or name in self._tokens.special]:
            stop = next((name for name in ends if name in stops), ends[0])
            return TurnEnding(stop, True, last.partition(stop)[0], *place)
        if self._tokens.eos is None:
            raise UserError(
                f"{self._key}: neither the chat template nor the tokenizer has a token that ends an answer. "
                "Set model.tokenizer to one with an EOS token."
            )
        return TurnEnding(self._tokens.eos, False, last, *place)


def shared_length(a: str, b: str) -> int:
    """Returns the length of the start that both have, in whole tags and words."""
    if a in ("", b):
        return len(a)
    length = 0
    for x, y in zip(_UNIT.finditer(a), _UNIT.finditer(b), strict=False):
        if x[0] != y[0]:
            break
        length = x.end()
    return length


def _opening(prompted: str, history: str, word: str) -> TurnOpening:
    prompt = after(prompted, word)
    return TurnOpening(prompt, prompt[: shared_length(prompt, history.partition(word)[2])])
