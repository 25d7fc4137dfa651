"""A source's tokens: all of them, or with `max_examples` only those of the records that a sample needs."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from polymoe.data.encode import Encoder
from polymoe.data.examples import RawExample
from polymoe.data.task_source import TaskSource
from polymoe.data.token_store import Encoded, TokenStore, cached_store
from polymoe.errors import UserError

# 2⁶⁴ over the golden ratio. Records that are ranked by multiples of it lie at nearly even distances however many are
# taken, and unlike a fixed stride they do not fall in with a file whose labels take turns.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

logger = logging.getLogger(__name__)


class TokenisedSource:
    """`store` has a row for each record, tokenised or not, so that a sample has the holdout of the whole source."""

    def __init__(self, source: TaskSource, encoder: Encoder, tokenizer_id: str) -> None:
        self._source, self._encoder = source, encoder
        self._identity = [tokenizer_id, encoder.seq_len, encoder.context]
        if source.limit is None:
            self.store = source.cached(self._identity, self._encode)
        else:
            self.store = self._index = source.index()
            self._records = np.arange(len(self.store.row_groups))  # of each row
            self._is_tokenised, self._rounds = np.zeros(len(self._records), bool), 0
        self._require_targets()

    def extend(self, held: np.ndarray, share: float) -> bool:
        """Tokenises more records if `split` needs some, and says whether it did. That may change what is `held`."""
        if self._source.limit is None:
            return False
        quotas = self._quotas(held, share, self._source.limit)
        if all((self.store.row_lengths[self._first(*quota)] >= 0).all() for quota in quotas):
            return False
        for rows, count in quotas:
            # Some will be dropped, or held out by other tasks.
            spare = (count // 8 + 8) * 4**self._rounds
            self._is_tokenised[self._records[self._first(rows, count + spare)]] = True
        self._rounds += 1
        self.store, self._records = self._index.filled_in(self._sample())
        self._require_targets()
        return True

    def split(self, held: np.ndarray, share: float) -> tuple[TokenStore, TokenStore]:
        """Returns the examples that are not `held`, and those that are. Call `extend` until it has nothing to do."""
        if self._source.limit is None:
            return self.store.view(~held), self.store.view(held)
        quotas = self._quotas(held, share, self._source.limit)
        # A document may have several pieces.
        kept, *evaluated = (self.store.view(self._first(rows, count)).spread(count) for rows, count in quotas)
        return kept, evaluated[0] if evaluated else self.store.view(held)

    def _quotas(self, held: np.ndarray, share: float, limit: int) -> list[tuple[np.ndarray, int]]:
        """Returns the rows of each side that is used, and how many examples it may have."""
        is_cut = np.count_nonzero(~held & (self.store.row_lengths != 0)) > limit
        evaluated = max(round(limit * share / (1 - share)), 1) if is_cut else len(held)
        return [(~held, limit), (held, evaluated)] if share else [(~held, limit)]

    def _first(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Marks those of `rows` that belong to the `count` usable records of lowest rank, or were dropped before."""
        ranks = (self._records.astype(np.uint64) + np.uint64(1)) * _GOLDEN
        is_start = np.diff(self._records, prepend=-1) > 0
        usable = ranks[rows & is_start & (self.store.row_lengths != 0)]
        return rows if count >= len(usable) else rows & (ranks <= np.partition(usable, count - 1)[count - 1])

    def _sample(self) -> TokenStore:
        source, numbers = self._source, np.flatnonzero(self._is_tokenised)

        def items() -> Iterator[Encoded]:
            records = zip(numbers.tolist(), compress(source.source.records(), self._is_tokenised), strict=False)
            yield from self._encode(source.builder.build(record)._replace(group=number) for number, record in records)
            source.require_unchanged()

        chosen = hashlib.sha256(numbers.tobytes()).hexdigest()
        return cached_store(source.cache, [source.content, source.settings, *self._identity, chosen], items)

    def _encode(self, raw_examples: Iterable[RawExample]) -> Iterator[Encoded]:
        logger.info("Tokenising %s", self._source.source.name)
        return self._encoder.encode(raw_examples)

    def _require_targets(self) -> None:
        if not len(self.store.usable_rows):
            seq_len, source = self._encoder.seq_len, self._source
            cut = f" in its first {seq_len} tokens. Raise train.seq_len if the prompts are longer than that"
            raise UserError(
                f"{source.key}: none of the {self.store.num_dropped:,} records of {source.source.name} has a target"
                f"{cut if seq_len else ''}. Check that the responses, texts or assistant turns are not empty."
            )
