"""Builds each token store once, whatever number of processes ask for it."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from polymoe.data.store import FORMAT_VERSION, Encoded, Origin, TokenStore, open_store, write_store
from polymoe.errors import UserError
from polymoe.store.files import atomic, discard

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def cached_store(cache: Path, identity: Any, encode: Callable[[], Iterable[Encoded | Origin]]) -> TokenStore:
    """`identity` holds, as JSON values, everything that the result of `encode` depends on."""
    entry = cache / f"tokens-v{FORMAT_VERSION}" / _digest(identity)[:32]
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
    return _digest(
        [rules, probe, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
