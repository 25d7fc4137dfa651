"""A function or class that a config names as FILE.py:NAME."""

import ast
import importlib.util
import symtable
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polymoe.errors import UserError, suggest
from polymoe.store.folder import RunFolder


def check_callable(spec: str, key: str) -> ast.Module:
    """Checks all that can be known without running the file."""
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise UserError(f"{key}: {file} does not exist. Paths are relative to the config file.")
    if run := next((folder for folder in path.parents if RunFolder(folder).is_run()), None):
        raise UserError(
            f"{key}: {file} lies in the run folder {run}, and polymoe runs no code from one. If you trust the file, "
            "move it out of there."
        )
    try:
        source = importlib.util.decode_source(path.read_bytes())
        tree, symbols = ast.parse(source), symtable.symtable(source, file, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{key}: {file} cannot be read as Python ({error}). Correct it.") from None
    names = [symbol.get_name() for symbol in symbols]
    # Either of these may bring names that the text does not show.
    is_open = "globals" in names or any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if name not in names and not is_open:
        raise _missing(spec, key, [symbol.get_name() for symbol in symbols if symbol.is_namespace()])
    return tree


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    check_callable(spec, key)
    file, _, name = spec.rpartition(":")
    # Named after its place, so that it hides no other module. Dataclasses need it in sys.modules.
    module_spec: Any = importlib.util.spec_from_file_location(f"polymoe user code {Path(file).resolve()}", file)
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    functions = [known for known, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise _missing(spec, key, functions)
    return getattr(module, name)


def _missing(spec: str, key: str, known: list[str]) -> UserError:
    file, _, name = spec.rpartition(":")
    return UserError(f"{key}: {file} has no function or class {name!r}. {suggest(name, known) if known else 'Add it.'}")
