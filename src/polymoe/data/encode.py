"""Drafts to tokens and targets, a batch at a time."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat, ChatTemplate
from polymoe.data.drafts import Draft, Pair
from polymoe.data.messages import is_answer
from polymoe.data.records import utf8
from polymoe.data.store import Encoded, Example
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
        piece_len: int = 512,
    ) -> None:
        """`stop_tokens` end the model's generation. Prompts and chats are cut at `seq_len`, if that is given, and
        documents are split into pieces of `piece_len`."""
        self._tokenizer, self._seq_len, self._piece_len, self._chat = tokenizer, seq_len, piece_len, task.chat
        self._key, self._stop_tokens, self._context = key, stop_tokens, context
        self._has_template = bool(tokenizer.chat_template)

    def check(self, draft: Draft) -> None:
        """Refuses a tokenizer that cannot encode examples of this kind."""
        if isinstance(draft.content, Chat) and not (self._chat and self._has_template):
            cause = "the tokenizer has none" if self._chat else "the task has 'chat: false'"
            fix = _TEMPLATE_FIX if self._chat else "Remove that setting"
            raise UserError(f"{self._key}: messages need a chat template, but {cause}. {fix}, or use 'prompt'.")
        if not isinstance(self._as_chat(draft), Chat):
            if self._tokenizer.eos_token_id is None:
                raise UserError(f"{self._key}: the tokenizer has no EOS token. Set model.tokenizer to one that has.")
        elif not self._tokenizer.is_fast:
            raise UserError(
                f"{self._key}: this tokenizer reports no offsets, which are needed to find the assistant's turns. "
                "Use one with a tokenizer.json, or write the format into 'prompt' and set 'chat: false'."
            )

    def encode(self, drafts: Iterable[Draft]) -> Iterator[Encoded]:
        for batch in _batches(drafts):
            contents = [self._as_chat(draft) for draft in batch]
            documents = self._documents([c for c in contents if isinstance(c, str) and c])
            pairs = self._pairs([c for c in contents if isinstance(c, Pair)])
            chats = self._chats([c for c in contents if isinstance(c, Chat)])
            for draft, content in zip(batch, contents, strict=True):
                if not content:
                    yield Encoded(None, draft.group, draft.group)
                elif isinstance(content, str):
                    yield from self._pieces(next(documents), draft.group)
                else:
                    example = next(pairs if isinstance(content, Pair) else chats)
                    if self._seq_len is None and self._context and len(example) > self._context:
                        raise UserError(
                            f"{draft.place}: has {len(example):,} tokens, but the model's context is {self._context:,}. "
                            "Shorten the record, or set train.seq_len to cut such examples."
                        )
                    yield self._truncated(example, draft.group)

    def prompt(self, place: str, content: str | Pair | Chat) -> list[int]:
        """The tokens that an answer follows: those of a text, of a pair's prompt, or of a whole conversation."""
        draft = Draft(place, content, group=0, size=0)
        if isinstance(content, Pair) and isinstance(chat := self._as_chat(draft), Chat):
            content = chat._replace(messages=chat.messages[:1])
        if isinstance(content, Chat):
            self.check(draft)
            text = self._template.render(content, add_generation_prompt=True)
        else:
            text = content if isinstance(content, str) else content.prompt
        utf8(text, place)
        return self._tokenize([text], special=not isinstance(content, Chat))["input_ids"][0]

    def end_of_turn(self) -> str:
        return self._template.end_of_turn if self._chat and self._has_template else ""

    def _as_chat(self, draft: Draft) -> str | Pair | Chat:
        """The content, with a pair turned into a chat where the template applies. Nothing to learn becomes ""."""
        content = draft.content
        if isinstance(content, Pair) and self._chat and self._has_template:
            turns = zip(("user", "assistant"), content, strict=True)
            return Chat(draft.place, [{"role": role, "content": text} for role, text in turns])
        if isinstance(content, Chat) and not any(map(is_answer, content.messages)):
            return ""
        return content

    def _documents(self, texts: list[str]) -> Iterator[np.ndarray]:
        eos = self._tokenizer.eos_token_id
        for ids in self._tokenize(texts, special=True)["input_ids"]:
            yield np.array(ids if ids[-1:] == [eos] else [*ids, eos])

    def _pairs(self, pairs: list[Pair]) -> Iterator[Example]:
        prompts = self._tokenize([pair.prompt for pair in pairs], special=True)["input_ids"]
        responses = self._tokenize([pair.response for pair in pairs], special=False)["input_ids"]
        eos = self._tokenizer.eos_token_id
        for prompt, response in zip(prompts, responses, strict=True):
            tokens = np.array([*prompt, *response, eos])
            yield Example(tokens, np.arange(len(tokens)) >= len(prompt), {len(tokens) - 1: eos})

    def _chats(self, chats: list[Chat]) -> Iterator[Example]:
        texts = [self._template.render(chat) for chat in chats]
        encoded = self._tokenize(texts, special=False, return_offsets_mapping=True)
        for chat, text, ids, offsets in zip(chats, texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            starts, ends = np.array(offsets[: self._seq_len]).reshape(-1, 2).T
            is_target = np.zeros(len(ids), bool)
            for start, end in self._template.assistant_spans(chat, text):
                is_target[: len(starts)] |= (ends > start) & (starts < end)
                # Each turn costs a rendering, and the later ones are cut off anyway.
                if end >= ends.max(initial=0):
                    break
            yield Example(np.array(ids), is_target, {int(at): ids[at] for at in np.flatnonzero(is_target)[-1:]})

    def _pieces(self, tokens: np.ndarray, group: int) -> Iterator[Encoded]:
        """Each piece starts with the last token of the one before, so every token is predicted exactly once."""
        whole = _digest(tokens)
        if len(tokens) < 2:
            yield Encoded(None, group, whole)
        for start in range(0, len(tokens) - 1, self._piece_len - 1):
            piece = tokens[start : start + self._piece_len]
            ends = {len(piece) - 1: int(piece[-1])} if start + len(piece) == len(tokens) else {}
            yield Encoded(Example(piece, np.arange(len(piece)) > 0, ends), group, whole)

    def _truncated(self, example: Example, group: int) -> Encoded:
        prompt = _digest(example.tokens[: example.is_target.argmax()])
        is_target = example.is_target[: self._seq_len]
        is_target[:1] = False
        if not is_target.any():
            return Encoded(None, group, prompt)
        ends = {at: token for at, token in example.ends.items() if at < len(is_target)}
        return Encoded(
            Example(example.tokens[: self._seq_len], is_target, ends), group, prompt, len(example) > len(is_target)
        )

    def _tokenize(self, texts: list[str], *, special: bool, **options: bool) -> Any:
        # verbose=False: texts past the model's length are expected, and are cut afterwards.
        tokenize: Any = self._tokenizer
        return tokenize(texts, add_special_tokens=special, return_attention_mask=False, verbose=False, **options)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._key)


def _digest(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest())


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch, size = [], 0
    for draft in drafts:
        batch.append(draft)
        size += draft.size
        if len(batch) == _BATCH_RECORDS or size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
