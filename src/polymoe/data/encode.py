"""Raw examples to tokens and targets, a batch at a time."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat, ChatTemplate, chat_examples
from polymoe.data.codec import AddedTokens, TextCodec
from polymoe.data.examples import Content, Pair, RawExample
from polymoe.data.records import short_hash
from polymoe.data.token_store import Encoded, Example, UncutExample
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The tokens of a document's pieces, unless `seq_len` is set.
DEFAULT_WIDTH = 512

_BATCH_RECORDS = 512
_BATCH_CHARS = 500_000
# Just any tokenizer with a template would not do: its tokens mean something else to the model.
_TEMPLATE_FIX = (
    "Set model.tokenizer to the instruct version of the same model, put a chat_template.jinja into the tokenizer's "
    "folder"
)


class Encoder:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        task: TaskConfig,
        key: str,
        *,
        stop_tokens: Collection[int] = (),
        seq_len: int | None = None,
        context: int | None = None,
    ) -> None:
        """`stop_tokens` end the model's generation. Prompts and chats are cut at `seq_len`, or without it refused past
        the model's `context`. Documents are split into pieces."""
        self._tokenizer, self._task, self._key = tokenizer, task, key
        self.stop_tokens = {*stop_tokens, tokenizer.eos_token_id} - {None}
        self.seq_len, self.context = seq_len, None if seq_len else context
        self._piece_len = seq_len or min(DEFAULT_WIDTH, context or DEFAULT_WIDTH)
        self._uses_template = task.chat and bool(tokenizer.chat_template)

    def check(self, raw: RawExample) -> None:
        """Refuses a tokenizer that cannot encode examples of this kind."""
        if isinstance(raw.content, Chat) and not self._uses_template:
            cause = "the tokenizer has none" if self._task.chat else "the task has 'chat: false'"
            fix = _TEMPLATE_FIX if self._task.chat else "Remove that setting"
            raise UserError(f"{self._key}: messages need a chat template, but {cause}. {fix}, or use 'prompt'.")
        if not self._is_chat(raw):
            if self._tokenizer.eos_token_id is None:
                raise UserError(f"{self._key}: the tokenizer has no EOS token. Set model.tokenizer to one that has.")
        elif not self._tokenizer.is_fast:
            raise UserError(
                f"{self._key}: this tokenizer reports no offsets, which are needed to find the assistant's turns. "
                "Use one with a tokenizer.json, or write the format into 'prompt' and set 'chat: false'."
            )

    def encode(self, raw_examples: Iterable[RawExample]) -> Iterator[Encoded]:
        for batch in _batches(raw_examples):
            contents = [self._own_content(raw) for raw in batch]
            contents = ["" if raw.is_empty else content for raw, content in zip(batch, contents, strict=True)]
            documents = self._documents([c for c in contents if isinstance(c, str) and c])
            answered = self._answered([c for c in contents if not isinstance(c, str)])
            for raw, content in zip(batch, contents, strict=True):
                if not content:
                    yield Encoded(None, raw.group, raw.group)
                elif isinstance(content, str):
                    yield from self._pieces(next(documents), raw.group)
                else:
                    yield self._limited(*next(answered), raw)

    def content(self, raw: RawExample) -> Content:
        """This is what the model sees, in training and when it generates."""
        content = self._own_content(raw)
        return content if isinstance(content, str) else self._with_system(content)

    def _own_content(self, raw: RawExample) -> Content:
        """The result has the special tokens in its cells settled, and is a chat where the template applies."""
        if isinstance(raw.content, Chat) and not self._uses_template:
            self.check(raw)
        content = raw.content if self._task.special_tokens == "keep" else self._escaped(raw)
        if isinstance(content, Pair) and self._uses_template:
            turns = [{"role": "user", "content": content.prompt}, {"role": "assistant", "content": content.response}]
            return Chat(raw.place, turns)
        return content

    def _with_system(self, content: Pair | Chat) -> Pair | Chat:
        if (system := self._task.system) is None:
            return content
        if isinstance(content, Pair):
            return content._replace(prompt=f"{system.rstrip()}\n\n{content.prompt}")
        messages = content.messages
        if messages and messages[0]["role"] in ("system", "developer"):
            if messages[0]["content"].strip():
                return content
            messages = messages[1:]
        place = f"{content.place} with {self._key}.system"
        return content._replace(place=place, messages=[{"role": "system", "content": system}, *messages])

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._key, self.stop_tokens)

    @cached_property
    def text_codec(self) -> TextCodec:
        added = AddedTokens(self._tokenizer)
        return TextCodec(self._tokenizer, added, added.without_reasoning_tags(added.special))

    @cached_property
    def chat_codec(self) -> TextCodec:
        return TextCodec(self._tokenizer, self.template.added, self.template.control_tokens)

    def _is_chat(self, raw: RawExample) -> bool:
        return self._uses_template and not isinstance(raw.content, str)

    def _escaped(self, raw: RawExample) -> Content:
        codec = self.chat_codec if self._is_chat(raw) else self.text_codec
        names = codec.names_in_json(raw.cells)
        if names and not self._is_chat(raw) and self._task.special_tokens is None:
            raise UserError(
                f"{raw.place}: found {names[0]!r}, the name of a special token. Set {self._key}.special_tokens to "
                "'keep' if the data is preformatted and means that token, or to 'text' if it means these characters."
            )
        if name := next((name for name in names if not codec.can_spell(name)), None):
            raise UserError(
                f"{raw.place}: found {name!r}, which this tokenizer cannot write as text. Remove it, or set "
                f"{self._key}.special_tokens to 'keep' if it means that token."
            )
        return raw.rewritten(codec.escape) if names else raw.content

    def _documents(self, texts: list[str]) -> Iterator[np.ndarray]:
        for ids in self.text_codec.tokenize_whole(texts):
            yield np.array(self.text_codec.with_eos(ids))

    def _answered(self, contents: list[Pair | Chat]) -> Iterator[tuple[UncutExample, int]]:
        """Yields each example with a hash of its prompt.

        That leaves out the task's system prompt, or tasks that have different ones would not know a shared question.
        """
        own = list(self._uncut(contents))
        seen = own if self._task.system is None else self._uncut(list(map(self._with_system, contents)))
        for whole, bare in zip(seen, own, strict=True):
            yield whole, short_hash(bare.example.tokens[: bare.prompt_length].tobytes())

    def _uncut(self, contents: list[Pair | Chat]) -> Iterator[UncutExample]:
        pairs = self._pairs([c for c in contents if isinstance(c, Pair)])
        chats = self._chats([c for c in contents if isinstance(c, Chat)])
        return (next(pairs if isinstance(content, Pair) else chats) for content in contents)

    def _pairs(self, pairs: list[Pair]) -> Iterator[UncutExample]:
        codec = self.text_codec
        prompts = codec.tokenize_whole([pair.prompt for pair in pairs])
        for prompt, response in zip(prompts, codec.tokenize([pair.response for pair in pairs]), strict=True):
            tokens = np.array([*prompt, *codec.with_eos(response.ids)])
            ends = {len(tokens) - 1: int(tokens[-1])}
            yield UncutExample(Example(tokens, np.arange(len(tokens)) >= len(prompt), ends), len(prompt))

    def _chats(self, chats: list[Chat]) -> Iterator[UncutExample]:
        """It is lazy, so that a batch without chats needs no template."""
        yield from chat_examples([self.template.transcribe(chat) for chat in chats], self.chat_codec)

    def _pieces(self, tokens: np.ndarray, group: int) -> Iterator[Encoded]:
        """Each piece starts with the last token of the one before, so every token is predicted exactly once."""
        whole = short_hash(tokens.tobytes())
        if len(tokens) < 2:
            yield Encoded(None, group, whole)
        for start in range(0, len(tokens) - 1, self._piece_len - 1):
            piece = tokens[start : start + self._piece_len]
            ends = {len(piece) - 1: int(piece[-1])} if start + len(piece) == len(tokens) else {}
            yield Encoded(Example(piece, np.arange(len(piece)) > 0, ends), group, whole)

    def _limited(self, whole: UncutExample, prompt: int, raw: RawExample) -> Encoded:
        example = whole.example
        if self.context and len(example) > self.context:
            raise UserError(
                f"{raw.place}: has {len(example):,} tokens, but the model's context is {self.context:,}. "
                "Shorten the record, or set train.seq_len to cut such examples."
            )
        is_target = example.is_target[: self.seq_len]
        is_target[:1] = False
        if not is_target.any():
            return Encoded(None, raw.group, prompt)
        ends = {at: token for at, token in example.ends.items() if at < len(is_target)}
        cut = Example(example.tokens[: self.seq_len], is_target, ends)
        return Encoded(cut, raw.group, prompt, len(cut) < len(example), whole.unseen_reasoning)


def _batches(raw_examples: Iterable[RawExample]) -> Iterator[list[RawExample]]:
    batch, size = [], 0
    for raw in raw_examples:
        batch.append(raw)
        size += len(raw.cells)
        if len(batch) == _BATCH_RECORDS or size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
