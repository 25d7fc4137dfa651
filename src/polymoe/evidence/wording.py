"""Numbers and lists as they stand in sentences."""

import math
from collections.abc import Sequence

_MAX_NAMES = 4


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str], most: int = _MAX_NAMES) -> str:
    """Names the first few, and the number of the rest."""
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def figure(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".removesuffix(".").replace("-", "−")


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def signed(value: float, spec: str = ".2f") -> str:
    return f"{value:+z{spec}}".replace("-", "−") if math.isfinite(value) else "–"
