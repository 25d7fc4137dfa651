"""The one exception for mistakes that a user can fix."""

import difflib
import re
import reprlib
import shlex
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from urllib.parse import unquote

# As in pyproject.toml. Installing these works whether polymoe came from a clone, a wheel or a git URL.
EXTRAS = {
    "wandb": ["wandb>=0.19.10"],
    "balance": ["torchjd[cagrad,quadprog-projector]>=0.18"],
    "tune": ["optuna>=5.1"],
    "ray": ["optuna>=5.1", "ray[train,tune]>=2.61"],
}

# After USER: in a URL, also one whose slashes a path has merged or that lacks its scheme, and in its query.
_PASSWORDS = (
    re.compile(r"((?::/+|^(?!\S*:/))[^:/\s]{0,256}:)(?P<secret>\S{1,1024})(?=@)"),
    re.compile(r"((?:password|passwd|pwd)=)(?P<secret>[^&;\s'\"]+)", re.IGNORECASE),
)


class UserError(ValueError):
    """A mistake in a config, file or argument. The message gives the place, what was found and the fix."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(hide_passwords(str(arg)) for arg in args))


def hide_passwords(text: str, url: str = "") -> str:
    """Those of the database URLs in the text. That of `url` is hidden wherever it stands, as a driver may quote it."""
    for pattern in _PASSWORDS:
        for match in pattern.finditer(url):
            text = text.replace(match["secret"], "***").replace(unquote(match["secret"]), "***")
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def brief(value: object) -> str:
    """A short `repr`. Passwords go first, since what is left of a shortened URL does not look like one."""
    return _Brief().repr(value)


class _Brief(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(hide_passwords(x), level)


def in_units(size: float) -> str:
    """Writes a number of bytes for a message."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def suggest(found: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Returns a sentence that offers the nearest known name. If none is near, it is `otherwise`, or lists them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(found.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return otherwise or f"Choose from: {', '.join(by_lower.values())}."


def require_integer(place: str, name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise UserError(f"{place}: found {name}={value!r}. Give an integer from {least} up.")


def require(package: str, extra: str, place: str) -> None:
    if find_spec(package) is None:
        raise missing_extra(package, extra, place)


def missing_extra(package: str, extra: str, place: str) -> UserError:
    """Names this Python, since the command may run without its environment being active."""
    command = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
    return UserError(f"{place}: {package} is not installed. To add polymoe's [{extra}] extra, run: {command}")
