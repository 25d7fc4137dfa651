"""A conversation to its text, tokens and targets, by one rule for any chat template.

The targets are all that the model must write at inference: from the end of its generation prompt through the token
that stops it. The text is the prompt that inference gives the last answer, followed by that answer, so a chat is
rendered a fixed number of times however long it is.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polymoe.data.chat.messages import REASONING, Chat, Message, is_answer, split_reasoning, without
from polymoe.data.chat.omissions import OmissionCheck, omission_error
from polymoe.data.chat.rendering import Renderer
from polymoe.data.chat.spans import PartLocation, Span, add_marks, assistant_spans, first_messages, read_marks
from polymoe.data.chat.turn_format import ReplyFormat, TurnFormat, shared_length
from polymoe.data.codec import AddedTokens, TextCodec, Tokens
from polymoe.data.records import as_json
from polymoe.data.token_store import Example, UncutExample
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The two names that templates give the switch.
_THINKING = {"enable_thinking": True, "thinking": True}
_MAX_FORMATS = 64


class Transcript(NamedTuple):
    prompt: str  # what inference gives the last answer
    earlier: list[Span]  # the answers in it
    written: str  # the last answer, through its stop token
    stop: str
    rest: str  # what the rendering has after that
    unseen_reasoning: int  # earlier turns whose reasoning the template leaves out
    reply_format: ReplyFormat


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", key: str, stop_tokens: Collection[int] = ()) -> None:
        """`stop_tokens` are those of the model's generation config."""
        self._renderer, self.added, self._key = Renderer(tokenizer), AddedTokens(tokenizer), key
        stop_ids = {*stop_tokens, tokenizer.eos_token_id}
        self._stops = frozenset(name for name, id_ in self.added.ids.items() if id_ in stop_ids)
        self._formats: dict[str, TurnFormat] = {}
        self._check = OmissionCheck(self._renderer)
        self._default = self._format({})

    @cached_property
    def stops(self) -> set[str]:
        """The tokens that end a turn of either kind."""
        text_stop = self._default.text_ending.stop
        return {text_stop, self._default.call_ending.stop} if self._renderer.renders_calls else {text_stop}

    @cached_property
    def control_tokens(self) -> set[str]:
        """These must not come from a record's text. Some tokenizers do not mark their role headers as special."""
        tags = self._default.reasoning_tags | self._format(_THINKING).reasoning_tags
        return self.added.without_reasoning_tags(self.added.special | self._default.structure | self.stops) - tags

    def prompt(self, chat: Chat) -> tuple[str, ReplyFormat]:
        """Returns what asks the model for the next turn, and how that will be written."""
        chat, turns = self._adapted(chat)
        prompt = self._renderer.render(chat, prompt=True)
        self._read_history(chat, prompt, turns)
        return prompt, turns.reply_format(prompt)

    def transcribe(self, chat: Chat) -> Transcript:
        """The chat must have an answer."""
        last = max(index for index, message in enumerate(chat.messages) if is_answer(message))
        whole, turns = self._adapted(chat, last)
        answered, answer = whole.until(last + 1), whole.messages[last]
        first = first_messages(answered.messages, turns)[last]
        asked, rendered = whole.until(first), self._renderer.render(answered)
        prompt = self._renderer.render(asked, prompt=True) if first else ""
        start = self._start_of_last(answered, first, prompt, rendered, turns)
        prompt = prompt or rendered[:start]
        earlier, unseen = self._read_history(asked, prompt, turns) if first else ([], 0)

        turn = rendered[start:]
        if (block := turns.block) is not None and turns.leaves_open(prompt):
            if block.closing.strip() not in turn:
                turn = block.closing + turn
            if not turns.renders_reasoning(answer):
                turn = answer.get(REASONING, "") + turn
                answered = answered._replace(messages=[*answered.messages[:-1], without(answer, REASONING)])
        self._check.last_turn(answered, first, prompt[-200:] + turn, turns)

        ending = turns.ending(answered.messages[first:])
        written, stop, rest = turn.rpartition(ending.stop) if ending.is_rendered else ("", "", "")
        if not stop:
            written = turn + ending.unrendered
        # A response template may end with the stop token itself.
        written = written.removesuffix(ending.stop) + ending.stop
        if last + 1 < len(whole.messages) and (text := self._renderer.attempt(whole)).startswith(prompt + written):
            rest = text[len(prompt) + len(written) :]
        return Transcript(prompt, earlier, written, ending.stop, rest, unseen, turns.reply_format(prompt))

    @cached_property
    def _knows_reasoning(self) -> bool:
        return (self._default.block or self._format(_THINKING).block) is not None

    def _format(self, variables: Mapping[str, Any]) -> TurnFormat:
        name = as_json(variables) if variables else ""
        if name not in self._formats:
            if len(self._formats) == _MAX_FORMATS:
                self._formats.clear()
            self._formats[name] = TurnFormat(self._renderer, self.added, self._stops, variables, self._key)
        return self._formats[name]

    def _adapted(self, chat: Chat, last: int | None = None) -> tuple[Chat, TurnFormat]:
        """Puts reasoning where the template wants it, and switches it on if the generation prompt would forbid it."""
        self._renderer.check_variables(chat)
        self._check.calls(chat)
        turns = self._format(chat.variables)
        if not any(REASONING in message or "</think>" in message["content"] for message in chat.messages):
            return chat, turns
        switched = chat.variables if turns.lets_reason else _THINKING | dict(chat.variables)
        thinking = self._format(switched)
        is_opened = thinking.leaves_open(thinking.after_user.prompt)
        messages = [
            _with_reasoning_apart(message, is_opened and thinking is turns)
            if thinking.renders_reasoning(message) or (index == last and is_opened)
            else message
            for index, message in enumerate(chat.messages)
        ]
        answered = messages if last is None else messages[: last + 1]
        question = max((index for index, message in enumerate(answered) if message["role"] == "user"), default=0)
        if thinking.lets_reason and any(REASONING in message for message in answered[question:]):
            return chat._replace(messages=messages, variables=switched), thinking
        return chat._replace(messages=messages), turns

    def _start_of_last(self, answered: Chat, first: int, prompt: str, rendered: str, turns: TurnFormat) -> int:
        """Where `rendered` goes on from the prompt. The template may write the turns before it differently there."""
        if prompt and rendered.startswith(prompt):
            return len(prompt)
        if prompt and prompt.endswith(tail := turns.opening(answered.messages[first - 1]["role"]).prompt):
            base = len(prompt) - len(tail)
            if rendered.startswith(prompt[:base]):
                return base + shared_length(tail, rendered[base:])
        locations = self._locate(answered, rendered, prompt=False)
        for index, span in assistant_spans(answered, rendered, locations, turns):
            if index == first and span is not None:
                return span.start
        raise omission_error(answered, next(part for part, _, _ in locations if part.message >= first))

    def _read_history(self, asked: Chat, prompt: str, turns: TurnFormat) -> tuple[list[Span], int]:
        """The answers in the prompt, and how many have lost their reasoning. Refuses any other loss."""
        self._check.tools(asked, prompt)
        if self._check.is_known_whole(asked, prompt):
            return [], 0
        locations = self._locate(asked, prompt, prompt=True)
        unseen = self._check.history(asked, locations, turns, self._knows_reasoning)
        spans = [
            item for item in assistant_spans(asked, prompt, locations, turns) if is_answer(asked.messages[item[0]])
        ]
        moved = {index for index, span in spans if span is None}
        return [span for _, span in spans if span is not None], len(unseen | moved)

    def _locate(self, chat: Chat, text: str, *, prompt: bool) -> list[PartLocation]:
        # Some templates search the system message for switches, and so notice its marks.
        for first in (0, 1) if chat.messages[0]["role"] == "system" else (0,):
            messages, parts = add_marks(chat.messages, first)
            marked = self._renderer.render(chat._replace(messages=messages), prompt=prompt)
            unmarked, locations = read_marks(marked, parts)
            if unmarked == text:
                return locations
        if lost := next((part for part, start, end in locations if start is None or end is None), None):
            raise omission_error(chat, lost)
        raise UserError(
            f"{chat.place}: the chat template rewrites these messages according to their text, so the assistant's "
            "turns cannot be told apart. Write the format into 'prompt' and set 'chat: false'."
        )


def _with_reasoning_apart(message: Message, is_opened: bool) -> Message:
    """A model whose generation prompt opens the block writes no opening tag."""
    if message["role"] != "assistant" or REASONING in message:
        return message
    reasoning, content = split_reasoning(message["content"], is_opened)
    return message | {"content": content} | ({REASONING: reasoning} if reasoning else {})


def chat_examples(transcripts: list[Transcript], codec: TextCodec) -> Iterator[UncutExample]:
    """Each prompt is tokenised alone, as at inference."""
    texts = [transcript.prompt for transcript in transcripts]
    prompts = codec.tokenize(texts)
    answers = codec.tokenize_after(texts, [transcript.written + transcript.rest for transcript in transcripts])
    ids, added = codec.added.ids, set(codec.added.ids.values())
    for transcript, prompt, answer in zip(transcripts, prompts, answers, strict=True):
        tokens, last = prompt.ids + answer, len(prompt.ids) - 1
        for _ in range(transcript.written.count(transcript.stop)):
            last = tokens.index(ids[transcript.stop], last + 1)
        turns = [*_in_tokens(transcript.earlier, prompt, added), Span(len(prompt.ids), last, transcript.stop)]

        is_target, ends = np.zeros(len(tokens), bool), dict[int, int]()
        for start, end, stop in turns:
            ends.pop(start, None)  # a turn that the next one continues has no stop
            is_target[start : end + 1], ends[end] = True, ids[stop]
        yield UncutExample(Example(np.array(tokens), is_target, ends), len(prompt.ids), transcript.unseen_reasoning)


def _in_tokens(spans: list[Span], tokens: Tokens, added: set[int]) -> Iterator[Span]:
    """A token across an edge is the turn's, unless it is an added one that has taken in some white space."""
    offsets = tokens.encoding.offsets if spans else []

    def token_at(place: int, unless_added: bool) -> int:
        index = bisect_right(offsets, place, key=itemgetter(1))
        is_across = index < len(offsets) and offsets[index][0] < place
        return index + (is_across and (tokens.ids[index] in added) == unless_added)

    return (Span(token_at(span.start, True), token_at(span.end, False), span.stop) for span in spans)
