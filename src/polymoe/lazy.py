"""Lets a package import each of its names on first use."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def importing_on_use(namespace: dict[str, Any], homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns the `__getattr__` of the package with these globals. `homes` has each name's module within it."""
    package = namespace["__name__"]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = value = getattr(import_module(f"{package}.{homes[name]}"), name)
        return value

    return find
