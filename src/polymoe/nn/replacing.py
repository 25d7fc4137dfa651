"""Replaces a module's attribute for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """An entry of the instance hides a method, a parameter or a buffer of that name, and leaves it as it is."""
    entries = vars(owner)
    former = {name: entries[name]} if name in entries else {}
    entries[name] = value
    try:
        yield
    finally:
        del entries[name]
        entries.update(former)
