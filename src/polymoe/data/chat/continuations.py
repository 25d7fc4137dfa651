"""Finds the chats that continue another, as where a conversation is stored once for each of its answers."""

import hashlib
from array import array
from collections.abc import Iterator

import numpy as np

from polymoe.data.chat.messages import Chat
from polymoe.data.store import Origin


class Continuations:
    """Two chats that merely start alike, as with a greeting, are not related."""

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

    def origins(self) -> Iterator[Origin]:
        """A chat and those that continue it get one in common."""
        whole, starts = (np.array(pairs, np.uint64).reshape(-1, 2) for pairs in (self._whole, self._starts))
        for these, others in ((whole, starts), (starts, whole)):
            yield from (Origin(*map(int, pair)) for pair in these[np.isin(these[:, 1], others[:, 1])])
