"""The one exception for mistakes that a user can fix."""

import difflib
import shlex
import sys
from collections.abc import Iterable
from importlib.util import find_spec

# As in pyproject.toml. Installing these works whether polymoe came from a clone, a wheel or a git URL.
EXTRAS = {
    "wandb": ["wandb>=0.19"],
    "balance": ["torchjd[cagrad,quadprog-projector]>=0.18"],
    "tune": ["optuna>=5.1"],
    "ray": ["optuna>=5.1", "ray[train,tune]>=2.61"],
}


class UserError(ValueError):
    """A mistake in a config, file or argument. The message gives the place, what was found and the fix."""


def suggest(found: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(found.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."


def require(package: str, extra: str, place: str) -> None:
    if find_spec(package) is None:
        raise missing_extra(package, extra, place)


def missing_extra(package: str, extra: str, place: str) -> UserError:
    """Names this Python, since the command may run without its environment being active."""
    command = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
    return UserError(f"{place}: {package} is not installed. To add polymoe's [{extra}] extra, run: {command}")
