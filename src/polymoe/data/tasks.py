"""The `tasks:` section of a config to token stores."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat
from polymoe.data.encode import Encoder
from polymoe.data.examples import ExampleBuilder, RawExample
from polymoe.data.holdout import Continuations, count_overlap, held_rows
from polymoe.data.readers import open_source
from polymoe.data.records import short_hash
from polymoe.data.token_store import Encoded, RecordKey, TokenStore, cached_store, empty_store, tokenizer_digest
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHECKED_RECORDS = 16

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    name: str
    weight: float
    train: TokenStore
    eval: TokenStore
    whole: TokenStore | None  # the train source, before any of it is held out
    sources: Mapping[str, str]  # a digest of each side's content, if it was opened
    num_withheld: int  # examples that it leaves out only because other tasks hold out their records
    num_overlapping: int = 0  # eval examples whose prompt or record some task trains on
    is_watched: bool = False  # it has only eval examples, and never trains


def prepare_tasks(
    tasks: Mapping[str, TaskConfig],
    tokenizer: "PreTrainedTokenizerBase",
    *,
    cache: Path,
    seq_len: int | None = None,
    context: int | None = None,
    max_eval_examples: int | None = None,
    eval_only: bool = False,
    stop_tokens: Collection[int] = (),
) -> list[Task]:
    """Returns the tasks in the order given, so that a task's id is its index.

    Without `seq_len` nothing is cut, and a prompt or chat that is longer than `context` is refused.
    With `eval_only`, a task that has an eval source gets an empty `train`, and its train source is not opened.
    """
    # Every source is opened and sampled first, so that a mistake in the last task does not wait for the others.
    opened = {}
    for name, task in tasks.items():
        key = f"tasks.{name}"
        for side in ["train"] if task.eval is None else ["eval"] if eval_only or task.is_watched else ["train", "eval"]:
            encoder = Encoder(tokenizer, task, key, stop_tokens=stop_tokens, seq_len=seq_len, context=context)
            opened[name, side] = _TaskSource(task, key, side, encoder)
    tokenizer_id = f"{tokenizer_digest(tokenizer)} {sorted(stop_tokens)}"
    stores = {place: source.store(cache, tokenizer_id) for place, source in opened.items()}

    wholes = {name: store for (name, side), store in stores.items() if side == "train"}
    held = held_rows(wholes, {name: task.holdout for name, task in tasks.items() if task.eval is None})

    prepared = []
    for name, task in tasks.items():
        train = held_out = empty_store()
        if (whole := wholes.get(name)) is not None:
            train, held_out = whole.view(~held[name]), whole.view(held[name])
            if not len(train):
                raise UserError(
                    f"tasks.{name}.train: other tasks hold out all of its records for evaluation. Give those tasks "
                    "an 'eval' file, or this one more records."
                )
        if task.eval is None and task.holdout:
            evaluated, withheld = held_out.spread(max_eval_examples), 0
        else:
            evaluated, withheld = stores.get((name, "eval"), empty_store()).head(max_eval_examples), len(held_out)
        sources = {side: opened[name, side].content for side in ("train", "eval") if (name, side) in opened}
        prepared.append(Task(name, task.weight, train, evaluated, whole, sources, withheld, is_watched=task.is_watched))
    overlaps = count_overlap([task.eval for task in prepared], [task.train for task in prepared])
    return [replace(task, num_overlapping=count) for task, count in zip(prepared, overlaps, strict=True)]


class _TaskSource:
    """A task's train or eval source. Creating it makes the cheap checks, and `store` tokenises it."""

    def __init__(self, task: TaskConfig, key: str, side: str, encoder: Encoder) -> None:
        self._task, self._key, self._encoder = task, f"{key}.{side}", encoder
        self._builder = ExampleBuilder(task, key)
        self._source = open_source(getattr(task, side), task, self._key, self._builder.columns)
        first_records = list(islice(self._source.records(), _CHECKED_RECORDS))
        if not first_records:
            raise UserError(f"{self._key}: {self._source.name} holds no records. Add some, or remove the task.")
        for record in first_records:
            self._builder.check(record)
            self._encoder.check(self._builder.build(record))

    @cached_property
    def content(self) -> str:
        return self._source.digest()

    def store(self, cache: Path, tokenizer_id: str) -> TokenStore:
        settings = self._task.model_dump(mode="json", exclude={"train", "eval", "holdout", "weight", "generate"})
        seq_len, context = self._encoder.seq_len, self._encoder.context
        store = cached_store(cache, [self.content, settings, tokenizer_id, seq_len, context], self._encode)
        if not len(store):
            cut = f" in its first {seq_len} tokens. Raise train.seq_len if the prompts are longer than that"
            raise UserError(
                f"{self._key}: none of the {store.num_dropped:,} records of {self._source.name} has a target"
                f"{cut if seq_len else ''}. Check that the responses, texts or assistant turns are not empty."
            )
        return store

    def _encode(self) -> Iterator[Encoded | RecordKey]:
        logger.info("Tokenising %s", self._source.name)
        record_keys, continuations = list[RecordKey](), Continuations()

        def raw_examples() -> Iterator[RawExample]:
            for record in self._source.records():
                raw = self._builder.build(record)
                record_keys.append(RecordKey(raw.group, short_hash(repr(list(record.values.values())).encode())))
                if isinstance(raw.content, Chat):
                    continuations.add(raw.content, raw.group)
                yield raw

        for encoded in self._encoder.encode(raw_examples()):
            yield encoded
            yield from record_keys
            record_keys.clear()
        yield from continuations.record_keys()
        # Otherwise the new tokens would be cached under the old content's name.
        if self._source.digest() != self.content:
            raise UserError(f"{self._key}: {self._source.name} changed while it was read. Run again once it is whole.")
