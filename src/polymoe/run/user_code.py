"""A function or class that a config names as FILE.py:NAME."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polymoe.errors import UserError, suggest
from polymoe.store.folder import RunFolder


def load_callable(spec: str, key: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise UserError(f"{key}: {file} does not exist. Paths are relative to the config file.")
    if run := next((folder for folder in path.parents if RunFolder(folder).is_run()), None):
        raise UserError(
            f"{key}: {file} lies in the run folder {run}, and polymoe runs no code from one. If you trust the file, "
            "move it out of there."
        )
    # Named after its place, so that it hides no other module. Dataclasses need it in sys.modules.
    module_spec: Any = importlib.util.spec_from_file_location(f"polymoe user code {path}", file)
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    functions = [known for known, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise UserError(
            f"{key}: {file} has no function or class {name!r}. {suggest(name, functions) if functions else 'Add it.'}"
        )
    return getattr(module, name)
