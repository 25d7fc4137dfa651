"""Counts and lists as they appear in the findings and the report."""

from collections.abc import Sequence

_MAX_NAMES = 4


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str]) -> str:
    """The first few, and the number of the rest."""
    if len(items) > _MAX_NAMES:
        items = [*items[: _MAX_NAMES - 1], f"{len(items) - _MAX_NAMES + 1} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
