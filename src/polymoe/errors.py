"""The one exception for mistakes that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, file or argument. The message gives the place, what was found and the fix."""


def suggest(found: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(found.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."
