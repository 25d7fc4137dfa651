"""A task's train or eval source: its records as examples, and what the cache holds of them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat, is_answer
from polymoe.data.examples import ExampleBuilder, Pair, RawExample
from polymoe.data.holdout import Continuations
from polymoe.data.readers import open_source
from polymoe.data.records import short_hash
from polymoe.data.token_store import FORMAT_VERSION, Encoded, RecordKey, TokenStore, cached_store, json_digest
from polymoe.errors import UserError

_CHECKED_RECORDS = 16
# These have no say in what a record becomes.
_NOT_OF_RECORDS = {"train", "eval", "holdout", "max_examples", "weight", "generate"}

logger = logging.getLogger(__name__)


class TaskSource:
    """A task's train or eval source, before any tokenizer. Creating it checks its first records."""

    def __init__(self, task: TaskConfig, name: str, side: str, cache: Path) -> None:
        self.key, self.side, self.cache, location = f"tasks.{name}.{side}", side, cache, getattr(task, side)
        self.paths = location if isinstance(location, list) else [location]  # as the config gives them
        self.limit = task.max_examples if side == "train" or task.is_watched else None
        self.builder = ExampleBuilder(task, f"tasks.{name}")
        self.source = open_source(location, task, self.key, self.builder.columns)
        self.settings = task.model_dump(mode="json", exclude=_NOT_OF_RECORDS)
        try:
            self.first = []
            for record in list(islice(self.source.records(), _CHECKED_RECORDS)):
                self.builder.check(record)
                self.first.append(self.builder.build(record))
        except UserError:
            self.source.check_shards(self.builder.build)  # the cause may be a damaged archive, or another's columns
            raise
        if not self.first:
            raise UserError(f"{self.key}: {self.source.name} holds no records. Add some, or remove the task.")

    @cached_property
    def content(self) -> str:
        return self.source.digest()

    @cached_property
    def receipt(self) -> Path:
        """It exists once these files have passed. Their times will do, since tokenising reads each record anyway."""
        stamps = [(str(shard.file), shard.file.on_disk.stat()) for shard in self.source.shards]
        files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stamps]
        return self.cache / f"checked-v{FORMAT_VERSION}" / json_digest([files, self.settings])[:32]

    @property
    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in {shard.file.on_disk for shard in self.source.shards})

    def check_records(self) -> None:
        logger.info("Checking %s", self.source.name)
        if self.limit is None:
            for record in self.source.records():
                self.builder.build(record)
        else:
            self.index()
        with suppress(OSError):  # a cache that cannot be written gets its message when tokens are stored
            self.receipt.parent.mkdir(parents=True, exist_ok=True)
            self.receipt.touch()

    def index(self) -> TokenStore:
        """Has a row for each record, with all that the holdout goes by, and no tokens."""
        return self.cached(["index"], lambda raw_examples: map(_untokenised, raw_examples))

    def cached(self, identity: list[Any], encode: Callable[[Iterable[RawExample]], Iterable[Encoded]]) -> TokenStore:
        """Returns the store of all records. `identity` is what `encode` depends on."""

        def items() -> Iterator[Encoded | RecordKey]:
            record_keys, continuations = list[RecordKey](), Continuations()

            def raw_examples() -> Iterator[RawExample]:
                for record in self.source.records():
                    raw = self.builder.build(record)
                    record_keys.append(RecordKey(raw.group, short_hash(repr(list(record.values.values())).encode())))
                    if isinstance(raw.content, Chat):
                        continuations.add(raw.content, raw.group)
                    yield raw

            for encoded in encode(raw_examples()):
                yield encoded
                yield from record_keys
                record_keys.clear()
            yield from continuations.record_keys()
            self.require_unchanged()

        return cached_store(self.cache, [self.content, self.settings, *identity], items)

    def require_unchanged(self) -> None:
        """Otherwise the new tokens would be cached under the old content's name."""
        if self.source.digest() != self.content:
            raise UserError(f"{self.key}: {self.source.name} changed while it was read. Run again once it is whole.")


def _untokenised(raw: RawExample) -> Encoded:
    if raw.is_empty:
        return Encoded(None, raw.group, raw.group)
    prompt: Any = raw.content.prompt if isinstance(raw.content, Pair) else raw.content
    if isinstance(chat := raw.content, Chat):
        last = max(index for index, message in enumerate(chat.messages) if is_answer(message))
        turns = [
            (m["role"], m["content"], [call["function"] for call in m.get("tool_calls", ())]) for m in chat.messages
        ]
        prompt = turns[:last], chat.tools, chat.variables
    return Encoded(None, raw.group, short_hash(repr(prompt).encode()), is_skipped=True)
