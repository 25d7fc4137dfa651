"""Which records are held out for evaluation, decided for all tasks together so that none is trained on.

Records are related if they have the same prompt or the same used cells, are one record that tasks read differently, or
are chats of which one continues the other. A cluster is a set of records that such relations connect.
It is held out whole or not at all.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polymoe.data.chat.messages import Chat
from polymoe.data.token_store import RecordKey, TokenStore

MAX_HELD_OUT_RECORDS = 1000

_MOST_ANSWERS = 64  # that are commonly sampled for one question
_NO_HASHES = np.empty(0, np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def held_rows(stores: Mapping[str, TokenStore], shares: Mapping[str, float]) -> dict[str, np.ndarray]:
    """For each task's whole train source, marks the rows that it must not train on.

    Tasks without a share have no say in the choice, so `polymoe eval` makes the same one without their sources.
    """
    splitting = {name: store for name, store in stores.items() if shares.get(name)}
    by_prompt = {name for name, store in stores.items() if _has_separable_prompts(store, shares.get(name, 0))}
    while True:
        clusters = _clusters(splitting, by_prompt)
        chosen, stuck = _choose(splitting, shares, clusters)
        # Together, tasks' prompts can connect all records, as the rows and the columns of a grid do.
        if not (stuck := [name for name in stuck if name in by_prompt]):
            break
        by_prompt.remove(min(stuck, key=lambda name: len(_prompt_counts(stores[name]))))

    held = {name: _among(names, chosen) for name, names in clusters.items()}
    hashes = _sorted(
        part for name, store in splitting.items() for part in _hashes(store.view(held[name]), name in by_prompt)
    )
    return {name: held[name] if name in held else _related(stores[name], hashes, name in by_prompt) for name in stores}


def count_overlap(evaluated: Sequence[TokenStore], trained: Sequence[TokenStore]) -> list[int]:
    """For each of `evaluated`, how many of its examples are related to one that is trained on."""
    asked = _sorted(part for store in evaluated for part in _hashes(store, by_prompt=True))
    # A prompt that all of a task's examples have tells nothing of any one of them.
    parts = (part for store in trained for part in _hashes(store, len(store) == 1 or len(_prompt_counts(store)) > 1))
    seen = _sorted(part[_among(part, asked)] for part in parts)
    return [int(_related(store, seen, by_prompt=True)[store.kept_rows].sum()) for store in evaluated]


class Continuations:
    """Finds the chats that continue others. Two that merely start alike, as with a greeting, are not related."""

    def __init__(self) -> None:
        # Pairs of a chat's group and a hash of its messages through an answer: the last one, and each earlier one.
        self._whole, self._starts = array("Q"), array("Q")

    def add(self, chat: Chat, group: int) -> None:
        so_far, hashes = hashlib.blake2b(digest_size=8), list[int]()
        for message in chat.messages:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            so_far.update(repr((message["role"], message["content"], calls)).encode())
            if message["role"] == "assistant":
                hashes += group, int.from_bytes(so_far.digest())
        self._starts.extend(hashes[:-2])
        self._whole.extend(hashes[-2:])

    def record_keys(self) -> Iterator[RecordKey]:
        """A chat and those that continue it get a key in common."""
        whole, starts = (np.array(pairs, np.uint64).reshape(-1, 2) for pairs in (self._whole, self._starts))
        for these, others in ((whole, starts), (starts, whole)):
            yield from (RecordKey(*map(int, pair)) for pair in these[np.isin(these[:, 1], others[:, 1])])


def _clusters(stores: Mapping[str, TokenStore], by_prompt: Collection[str]) -> dict[str, np.ndarray]:
    """Names each row's cluster by a hash, so that the lowest names are a sample from all over the files.

    A group that is related to no other is its own name.
    """
    prompts = [(store.row_prompts, store.row_groups) for name, store in stores.items() if name in by_prompt]
    record_keys = [(store.record_keys["cells"], store.record_keys["group"]) for store in stores.values()]
    links = np.concatenate([_links(prompts), _links(record_keys)], axis=1)
    linked, _ = _runs(_sorted(links))
    # Hashed again, or large clusters would have the lowest names.
    names = linked[_roots(len(linked), _places(links[0], linked), _places(links[1], linked))] * _ODD
    clusters = {name: store.row_groups.copy() for name, store in stores.items()}
    for groups in clusters.values():
        is_linked = _among(groups, linked)
        groups[is_linked] = names[_places(groups[is_linked], linked)]
    return clusters


def _links(columns: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """[2, links]: enough pairs of groups to connect all that have the same key. `columns` are keys and groups."""
    keys = np.concatenate([_NO_HASHES, *(keys for keys, _ in columns)])
    groups = np.concatenate([_NO_HASHES, *(groups for _, groups in columns)])[keys.argsort()]
    keys.sort()
    is_link = (keys[1:] == keys[:-1]) & (groups[1:] != groups[:-1])
    return np.stack([groups[1:][is_link], groups[:-1][is_link]])


def _roots(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The lowest node that each is connected to, by hooking and pointer jumping (Shiloach and Vishkin, 1982)."""
    roots = np.arange(count)
    while (apart := roots[left] != roots[right]).any():
        left, right = roots[left[apart]], roots[right[apart]]
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while ((jumped := roots[roots]) != roots).any():
            roots = jumped
    return roots


class _Candidates(NamedTuple):
    """A task's clusters, in the order of their names."""

    names: np.ndarray
    sizes: np.ndarray  # in the task's distinct records
    quota: int

    @classmethod
    def of(cls, groups: np.ndarray, clusters: np.ndarray, share: float) -> "_Candidates":
        """The arrays hold each row's group and cluster."""
        distinct = groups.argsort()
        distinct = distinct[_is_first(groups[distinct])]
        quota = min(max(round(share * len(distinct)), 1), MAX_HELD_OUT_RECORDS, len(distinct) - 1)
        return cls(*_runs(_sorted([clusters[distinct]])), quota)

    def indispensable(self) -> np.ndarray:
        """Returns the clusters that the task cannot spare, whichever task would like to hold them out."""
        return self.names[self.sizes > min(max(self.quota, self.sizes.sum() // 2), MAX_HELD_OUT_RECORDS)]

    def pick(self, barred: np.ndarray) -> np.ndarray:
        """Picks the lowest clusters that fit in the quota together, or else the smallest."""
        allowed = ~_among(self.names, barred)
        picked, room = [], self.quota
        for index in np.flatnonzero(allowed & (self.sizes <= room))[: 2 * room]:
            if self.sizes[index] <= room:
                picked.append(index)
                room -= self.sizes[index]
        if picked or not (self.quota and allowed.any()):
            return self.names[picked]
        return self.names[allowed][[self.sizes[allowed].argmin()]]


def _choose(
    stores: Mapping[str, TokenStore], shares: Mapping[str, float], clusters: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, list[str]]:
    """Returns the names of the clusters to hold out, and the tasks that found none."""
    candidates = {name: _Candidates.of(stores[name].row_groups, clusters[name], shares[name]) for name in stores}
    barred, picks = _sorted(each.indispensable() for each in candidates.values()), {}
    for name, store in stores.items():
        picks[name], kept = candidates.pop(name).pick(barred), store.usable_rows
        # Dropped records take part, so that the split does not move with seq_len, unless that empties a side.
        if not 0 < _among(clusters[name][kept], picks[name]).sum() < len(kept):
            picks[name] = _Candidates.of(store.row_groups[kept], clusters[name][kept], shares[name]).pick(barred)
    chosen = _sorted(picks.values())
    for name, store in stores.items():
        names = clusters[name][store.usable_rows]
        if _among(names, chosen).all():  # by the picks of several tasks
            chosen = chosen[chosen != names.max()]
    return chosen, [name for name, picked in picks.items() if not len(picked)]


def _has_separable_prompts(store: TokenStore, share: float) -> bool:
    """Otherwise the task has one prompt or a few, which are instructions or labels that both sides need."""
    counts = _prompt_counts(store)
    return len(counts) > 1 and counts.min() <= max(min(share * counts.sum(), MAX_HELD_OUT_RECORDS), _MOST_ANSWERS)


def _prompt_counts(store: TokenStore) -> np.ndarray:
    return _runs(_sorted([store.row_prompts[store.usable_rows]]))[1]


def _hashes(store: TokenStore, by_prompt: bool) -> Iterable[np.ndarray]:
    """Yields all hashes by which another record could be related to one of the store's examples."""
    groups = _sorted([store.row_groups[store.usable_rows]])
    yield groups
    yield store.record_keys["cells"][_among(store.record_keys["group"], groups)]
    if by_prompt:
        yield store.row_prompts[store.usable_rows]


def _related(store: TokenStore, hashes: np.ndarray, by_prompt: bool) -> np.ndarray:
    """Marks the source's rows that have one of `hashes`."""
    groups = _sorted([hashes, store.record_keys["group"][_among(store.record_keys["cells"], hashes)]])
    return _among(store.row_groups, groups) | (by_prompt and _among(store.row_prompts, hashes))


# np.unique and np.isin take several times the memory and the time of these.


def _sorted(parts: Iterable[np.ndarray]) -> np.ndarray:
    values = np.concatenate([_NO_HASHES, *parts])
    values.sort()
    return values


def _runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and how often each appears."""
    starts = np.flatnonzero(_is_first(ordered))
    return ordered[starts], np.diff(starts, append=len(ordered))


def _is_first(ordered: np.ndarray) -> np.ndarray:
    return np.r_[True, ordered[1:] != ordered[:-1]][: len(ordered)]


def _places(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Like np.searchsorted, which in a large array is many times as fast for values that are in order themselves."""
    order, places = values.argsort(), np.empty(len(values), np.intp)
    places[order] = np.searchsorted(ordered, values[order])
    return places


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(_places(values, ordered), mode="clip") == values
