"""Texts to tokens and back, such that the name of a special token in a record can stay text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from polymoe.data.records import as_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Noncharacters, which Unicode sets aside for a program's own use. Inside a name, they keep it from being matched.
_ESCAPE = "\ufdd0\ufdef\ufdd7"
_CONTEXT_CHARS = 128
_REASONING_TAG = re.compile(r"\W+(?:\w+:)?(?:think|thinking|thought|reasoning)\W+", re.IGNORECASE)
_NOTHING = "(?!)"


class Tokens(NamedTuple):
    ids: list[int]
    encoding: Encoding  # has the offsets, which are slow to hold for a whole batch. None from a slow tokenizer


class AddedTokens:
    """The tokens that a tokenizer finds by name before it splits the rest."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        added = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.ids = {token.content: id_ for id_, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self.special |= self.ids.keys() & set(tokenizer.all_special_tokens)
        self.eos: str | None = tokenizer.eos_token
        self._pattern = _any_of(self.ids)

    def names_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    @staticmethod
    def without_reasoning_tags(names: Iterable[str]) -> set[str]:
        return {name for name in names if not _REASONING_TAG.fullmatch(name)}


class TextCodec:
    """A tokenizer that reads an escaped name of one of the `control` tokens as it reads any other word."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", added: AddedTokens, control: Iterable[str]) -> None:
        self._tokenizer: Any = tokenizer
        self.added, self._control = added, frozenset(control)
        self._control_ids = {added.ids[name] for name in self._control}
        self._names = _any_of(self._control)
        self._by_json = {as_json(name)[1:-1]: name for name in self._control}
        self._names_in_json = _any_of(self._by_json)

    def names_in_json(self, text: str) -> list[str]:
        return [self._by_json[name] for name in dict.fromkeys(self._names_in_json.findall(text))]

    def can_spell(self, name: str) -> bool:
        """It cannot if the name is also a word of the vocabulary."""
        if not self._tokenizer.is_fast:
            return False
        return self.added.ids[name] not in self.tokenize([self.escape(name)])[0].ids

    def escape(self, value: Any) -> Any:
        """Escapes the names in a text, or in all the texts of a list or an object."""
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        # Between all characters, since one name may hold another.
        return self._names.sub(lambda name: _ESCAPE.join(name[0]), value)

    def tokenize(self, texts: list[str]) -> list[Tokens]:
        """Nothing is put around them."""
        if not texts:
            return []
        # verbose=False: a document may well be longer than the model's context.
        encoded = self._tokenizer(texts, verbose=False, add_special_tokens=False, return_attention_mask=False)
        results = list(map(Tokens, encoded["input_ids"], encoded.encodings or [None] * len(texts)))
        for index, text in enumerate(texts):
            if _ESCAPE in text:
                encoding = self._unescaping.encode(text, add_special_tokens=False)
                results[index] = Tokens(encoding.ids, encoding)
        return results

    def tokenize_whole(self, texts: list[str]) -> Iterator[list[int]]:
        """Adds what the tokenizer puts around a text, such as BOS, unless the text has that already."""
        for ids, _ in self.tokenize(texts):
            before, behind = self._around
            has_start, has_end = ids[:1] == before[:1], ids[-1:] == behind[-1:]
            yield [*(() if has_start else before), *ids, *(() if has_end else behind)]

    def tokenize_after(self, prompts: list[str], texts: list[str]) -> Iterator[list[int]]:
        """Tokenises each text as it follows its prompt. Alone, a text might be given a space at its start."""
        contexts = [self._end_of(prompt) for prompt in prompts]
        distinct = list(dict.fromkeys(contexts))
        alone = {context: tokens.ids for context, tokens in zip(distinct, self.tokenize(distinct), strict=True)}
        together = self.tokenize([context + text for context, text in zip(contexts, texts, strict=True)])
        for context, text, (ids, _) in zip(contexts, texts, together, strict=True):
            if ids[: len(alone[context])] == alone[context]:
                yield ids[len(alone[context]) :]
            else:
                # A token has joined the two, as none does with an added token.
                yield self.tokenize([min(self._control) + text])[0].ids[1:]

    def with_eos(self, ids: list[int]) -> list[int]:
        """A preformatted text may have one already, and a line end after it."""
        eos = self._tokenizer.eos_token_id
        for last in range(len(ids) - 1, max(len(ids) - 4, -1), -1):
            if ids[last] == eos and not self._decode(ids[last + 1 :]).strip():
                return ids[: last + 1]
        return [*ids, eos]

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens become their names, and a name that other tokens spell out is escaped."""
        runs = groupby(tokens, self._control_ids.__contains__)
        return "".join(self._decode(run) if is_control else self.escape(self._decode(run)) for is_control, run in runs)

    def plain(self, text: str) -> str:
        """Removes the control tokens, and restores the escaped names."""
        return self._names.sub("", text).replace(_ESCAPE, "")

    def _decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def _end_of(self, prompt: str) -> str:
        """The end starts at the last added token, since nothing before that affects the tokens after it."""
        end = prompt[-_CONTEXT_CHARS:]
        names = self.added.names_in(end)
        return end[end.rfind(names[-1]) :] if names else end

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        whole, bare = (self._tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def _unescaping(self) -> Tokenizer:
        """A copy that first looks for the names, and only then drops the escapes."""
        rules = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in rules["added_tokens"]:
            token["normalized"] &= token["content"] not in self._control
        unescaping = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": list(filter(None, [unescaping, rules["normalizer"]]))}
        return Tokenizer.from_str(json.dumps(rules | {"normalizer": normalizer, "truncation": None, "padding": None}))


def restore_escapes(rendered: str) -> str:
    """A template may print a value as Python does, or as JSON in ASCII."""
    return rendered.replace(ascii(_ESCAPE)[1:-1], _ESCAPE)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))) or _NOTHING)
