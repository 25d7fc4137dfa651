"""Tokenised examples on disk: each store is built once, in the cache, and read through memory-mapped views."""

import hashlib
import json
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from filelock import FileLock

from polymoe.errors import UserError
from polymoe.store.files import atomic, discard, file_digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Raise this whenever the files below, or the way a record becomes tokens, change.
FORMAT_VERSION = 4

# One row per example. A dropped record keeps a row of length 0, so that every view can count its own. A record that
# was not tokenised has one of length -1, so that it takes part in the holdout.
_ROW = np.dtype(
    [
        ("start", "<i8"),
        ("group", "<u8"),
        ("prompt", "<u8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("max_id", "<i4"),
        ("truncated", "?"),
        ("unseen_reasoning", "<i4"),
    ]
)
_END = np.dtype([("position", "<i8"), ("token", "<i4")])
_RECORD_KEY = np.dtype([("group", "<u8"), ("cells", "<u8")])
_FILES: dict[str, np.dtype] = {
    "tokens.bin": np.dtype("<i4"),
    "is_target.bin": np.dtype("?"),
    "ends.bin": _END,
    "rows.bin": _ROW,
    "origins.bin": _RECORD_KEY,
}
_MANIFEST = "manifest.json"


@dataclass(frozen=True, eq=False)
class Example:
    """`is_target[j]` says that `labels[j]` is predicted from the tokens before j, so `is_target[0]` is False.

    `ends` has the position and the token at which each answer or document stops. A chat's history may hold another
    token there: a gpt-oss model stops with <|return|>, and later turns see <|end|> in its place.
    """

    tokens: np.ndarray
    is_target: np.ndarray
    ends: Mapping[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def labels(self) -> np.ndarray:
        labels = self.tokens.copy()
        labels[list(self.ends)] = list(self.ends.values())
        return labels


class UncutExample(NamedTuple):
    example: Example
    prompt_length: int
    unseen_reasoning: int = 0


class Encoded(NamedTuple):
    """An example to be stored, or None for a dropped record."""

    example: Example | None
    group: int  # a hash of the cells that were used, so identical records and their pieces share it
    prompt: int  # a hash of the tokens that the last answer follows, or of a whole document's
    truncated: bool = False
    unseen_reasoning: int = 0  # earlier turns whose reasoning the chat template leaves out
    is_skipped: bool = False  # it has no example only because it was not tokenised


class RecordKey(NamedTuple):
    """Ties a record's group to a hash of all its cells, by which tasks that use other columns recognise it.

    A chat has one more key for each chat that it continues, or that continues it.
    """

    group: int
    cells: int


class TokenStore:
    """A sequence of examples whose tokens stay on disk. Views share the rows, and `members` marks those in each."""

    def __init__(self, arrays: Sequence[np.ndarray], digest: str, members: np.ndarray | None = None) -> None:
        """There is an array for each of the store's files."""
        self._tokens, self._is_target, self._ends, rows, self.record_keys = arrays
        self._rows, self._digest = rows, digest
        self._members = members = np.ones(len(rows), bool) if members is None else members
        self.kept_rows = np.flatnonzero(members & (rows["length"] > 0))
        self.lengths: np.ndarray = rows["length"][self.kept_rows]
        self.num_tokens = int(self.lengths.sum(dtype=np.int64))
        self.num_targets = int(rows["targets"].sum(dtype=np.int64, where=members))
        self.num_truncated = int(rows["truncated"].sum(where=members))
        self.num_dropped = int((members & (rows["length"] == 0)).sum())
        self.num_unseen_reasoning = int(rows["unseen_reasoning"].sum(where=members))
        self.max_token_id = int(rows["max_id"].max(initial=-1, where=members))

    def __len__(self) -> int:
        return len(self.kept_rows)

    def __getitem__(self, index: int) -> Example:
        start = int(self._rows["start"][self.kept_rows[index]])
        span = slice(start, start + int(self.lengths[index]))
        first, last = (bisect_left(self._ends["position"], edge) for edge in (span.start, span.stop))
        ends = {position - start: token for position, token in self._ends[first:last].tolist()}
        return Example(self._tokens[span].astype(np.int64), self._is_target[span].copy(), ends)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokens and of which examples this view holds. Paths and times play no part."""
        digest = hashlib.sha256(self._digest.encode() if len(self) else b"")
        digest.update(self._rows["start"][self.kept_rows].tobytes())
        digest.update(self.lengths.tobytes())
        return digest.hexdigest()

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The source's answers and documents stop at these tokens."""
        return frozenset(np.unique(self._ends["token"]).tolist())

    @cached_property
    def target_tokens(self) -> frozenset[int]:
        """Every token that the source's examples teach."""
        found, step = set(self.end_tokens), 1 << 22
        for start in range(0, len(self._tokens), step):
            part = slice(start, start + step)
            found.update(np.flatnonzero(np.bincount(self._tokens[part][self._is_target[part]])).tolist())
        return frozenset(found)

    @property
    def row_groups(self) -> np.ndarray:
        """This covers all the source's rows, with those of dropped records."""
        return self._rows["group"]

    @property
    def row_prompts(self) -> np.ndarray:
        return self._rows["prompt"]

    @property
    def row_lengths(self) -> np.ndarray:
        return self._rows["length"]

    @property
    def usable_rows(self) -> np.ndarray:
        """These are the kept rows, and those of records that were not tokenised."""
        return np.flatnonzero(self._members & (self.row_lengths != 0))

    def filled_in(self, sample: "TokenStore") -> tuple[Self, np.ndarray]:
        """Puts the examples of `sample` in the place of their skipped records, and gives each row's record number.

        This store has a row for each record, and the groups of `sample` are numbers of those.
        """
        numbers, is_left = sample.row_groups.astype(np.intp), np.ones(len(self._rows), bool)
        is_left[numbers] = False
        rows = np.concatenate([sample._rows, self._rows[is_left]])
        rows["group"][: len(numbers)] = self.row_groups[numbers]
        # A skipped record has a hash of its prompt's text. Where the tokens of that text are known, theirs counts.
        texts, first = np.unique(self.row_prompts[numbers], return_index=True)
        prompts = rows["prompt"][len(numbers) :]
        is_known = np.isin(prompts, texts)
        prompts[is_known] = sample.row_prompts[first[np.searchsorted(texts, prompts[is_known])]]
        records = np.concatenate([numbers, np.flatnonzero(is_left)])
        order = records.argsort(kind="stable")
        arrays = sample._tokens, sample._is_target, sample._ends, rows[order], self.record_keys
        return type(self)(arrays, sample._digest), records[order]

    def head(self, count: int | None) -> Self:
        """The first `count` examples; None means all."""
        return self if count is None or count >= len(self) else self.view(self._members[: self.kept_rows[count]])

    def spread(self, count: int | None) -> Self:
        """`count` examples at even distances; None means all."""
        if count is None or count >= len(self):
            return self
        members = self._members.copy()
        members[np.delete(self.kept_rows, (2 * np.arange(count) + 1) * len(self) // (2 * count))] = False
        return self.view(members)

    def view(self, members: np.ndarray) -> Self:
        """`members` marks rows of the source, from its first on."""
        arrays = self._tokens, self._is_target, self._ends, self._rows[: len(members)], self.record_keys
        return type(self)(arrays, self._digest, members)


def empty_store() -> TokenStore:
    return TokenStore([np.empty(0, dtype) for dtype in _FILES.values()], "")


def write_store(folder: Path, items: Iterable[Encoded | RecordKey]) -> None:
    with ExitStack() as files:
        tokens, is_target, ends, rows, record_keys = (
            files.enter_context((folder / name).open("wb")) for name in _FILES
        )
        start = 0
        for item in items:
            if isinstance(item, RecordKey):
                record_keys.write(struct.pack("<QQ", *item))
                continue
            example, group, prompt, truncated, unseen_reasoning, is_skipped = item
            row = (start, group, prompt, -int(is_skipped), 0, -1, False, 0)
            if example is not None:
                targets = int(np.count_nonzero(example.is_target))
                max_id = max([example.tokens.max(), *example.ends.values()])
                row = (start, group, prompt, len(example), targets, max_id, truncated, unseen_reasoning)
                stops = [(start + at, token) for at, token in sorted(example.ends.items())]
                ends.write(np.array(stops, _END).tobytes())
                tokens.write(example.tokens.astype(_FILES["tokens.bin"]).tobytes())
                is_target.write(example.is_target.tobytes())
                start += len(example)
            rows.write(np.array(row, _ROW).tobytes())
    (folder / _MANIFEST).write_text(json.dumps(_manifest(folder)))


def open_store(folder: Path) -> TokenStore | None:
    """Returns None if the folder is missing, damaged or of another version."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest != _manifest(folder):
            return None
    except (OSError, ValueError):
        return None
    arrays = [_map(folder / name, dtype) for name, dtype in _FILES.items()]
    return TokenStore(arrays, manifest["tokens.bin"] + manifest["is_target.bin"])


def _manifest(folder: Path) -> dict[str, int | str]:
    return {"version": FORMAT_VERSION} | {name: file_digest(folder / name) for name in _FILES}


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def cached_store(cache: Path, identity: Any, encode: Callable[[], Iterable[Encoded | RecordKey]]) -> TokenStore:
    """`identity` holds, as JSON values, everything that the result of `encode` depends on."""
    entry = cache / f"tokens-v{FORMAT_VERSION}" / json_digest(identity)[:32]
    if (store := open_store(entry)) is not None:
        return store
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            # Another process may have built it while this one waited.
            if (store := open_store(entry)) is None:
                discard(entry)
                with atomic(entry) as draft:
                    draft.mkdir()
                    write_store(draft, encode())
                store = open_store(entry)
    except OSError as error:
        raise UserError(
            f"cache: cannot write to {cache} ({error.strerror}). Free some space, or set 'cache' to another folder."
        ) from None
    if store is None:
        raise UserError(f"cache: {entry} did not read back as it was written. Set 'cache' to a folder on another disk.")
    return store


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    # A call also clears the padding and truncation that earlier calls left in the backend.
    probe = tokenizer("A probe: 1 é 字\n")["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.get_vocab() if backend is None else backend.to_str()
    return json_digest(
        [rules, probe, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    )


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
