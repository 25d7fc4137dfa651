"""What the defaults came to in a run or a study of format 1, which stored its config but not what was left out."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from polymoe.config import Config, ModelConfig, TaskConfig
from polymoe.data.readers import open_source
from polymoe.data.records import plain_name
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture, load_tokenizer
from polymoe.models.routers import stated_balance_coefficient
from polymoe.models.upcycling import layer_settings
from polymoe.store.folder import RunFolder

_SEQ_LEN = 512


def changed_defaults(config: Config) -> dict[str, Any]:
    """Those that the stored config shows: examples were cut by default, and a bare section meant none."""
    model = {key: None for key in ("lora", "moe", "upcycle") if getattr(config.model, key) is None}
    tasks = {name: {"generate": None} for name, task in config.tasks.items() if task.generate is None}
    return {"model": model, "tasks": tasks, "train": {"seq_len": _SEQ_LEN} if config.train.seq_len == _SEQ_LEN else {}}


def former_meanings(config: Config, run: RunFolder | None, tasks: Mapping[str, TaskConfig]) -> dict[str, Any]:
    """Of settings that are null in the stored config. `tasks` says where the data is today.

    The balance loss had the model's coefficient itself, not that times the experts that a token chooses. The names of
    special tokens became those tokens, which in a chat was a fault, but elsewhere is still a choice.
    """
    model = config.model
    if run is not None and run.model.exists():
        model = ModelConfig(path=str(run.model / "config.json"))
    architecture, has_template = load_architecture(model), bool(load_tokenizer(model).chat_template)
    is_stated = config.train.balance_coefficient is None and layer_settings(architecture) is None
    unset = [name for name, task in config.tasks.items() if task.special_tokens is None and name in tasks]
    plain = [name for name in unset if not (has_template and _is_chat(name, tasks[name]))]
    return {
        "train": {"balance_coefficient": stated_balance_coefficient(architecture)} if is_stated else {},
        "tasks": {name: {"special_tokens": "keep"} for name in plain},
    }


def _is_chat(name: str, task: TaskConfig) -> bool:
    if not task.chat or task.text is not None:
        return False
    if task.prompt is not None or task.messages is not None:
        return True
    for source in filter(None, (task.train, task.eval)):
        with suppress(UserError):  # `eval` and `predict` need no training data, and `train` reports this later
            first = next(open_source(source, task, f"tasks.{name}", []).records(), None)
            return first is not None and "text" not in map(plain_name, first.values)
    return True
