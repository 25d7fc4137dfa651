"""Works out what a run or study of format 1 did not store: what its defaults were, and whether its data was edited."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polymoe.config import Config, ModelConfig, TaskConfig
from polymoe.config.yaml_text import parse_yaml
from polymoe.data import Task
from polymoe.data.readers import open_source
from polymoe.data.records import plain_name
from polymoe.data.token_store import tokenizer_digest
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture, load_tokenizer
from polymoe.models.routers import stated_balance_coefficient
from polymoe.models.upcycling import layer_settings
from polymoe.run.model_spec import ModelSpec
from polymoe.run.train.optimizer import warmup_steps
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

_TRAIN_DEFAULTS = {"seq_len": 512, "microbatch_tokens": 1024}
_PLACEMENT = re.compile(r" on (\w+)(?::\d+)?, (?:fp32|bf16): ")
# The token cache of that time.
_CACHE, _CHAT_RULES, _MOST_HELD_OUT = "tokens-v2", 2, 1000
_ROW = np.dtype([("start", "<i8"), ("group", "<u8"), ("length", "<i4"), ("rest", "V9")])
_SETTINGS = (
    *("target", "format", "encoding", "delimiter", "columns", "prompt", "response", "chat", "text", "messages"),
    *("role_key", "content_key", "roles"),
)
# What was misread then, as a file's text shows it: numbers with a fraction or an exponent, and rows of totals.
_NUMBER, _TOTAL = r"(^|[:\[,])\s*(-?\d+[.eE][\d+-]|-0\b)", r"(?i:\btotals?\b)"
_MISREAD = {"jsonl": [_NUMBER], "json": [_NUMBER], "csv": [_TOTAL], "tsv": [_TOTAL], "text": []}
_UNKNOWN = " That release kept no digest of the data, so polymoe cannot rule out that it was also edited."


def changed_defaults(config: Config) -> dict[str, Any]:
    """Returns those that the stored config shows: examples were cut, microbatches had a fixed size, and a bare section
    meant none."""
    model = {key: None for key in ("lora", "moe", "upcycle") if getattr(config.model, key) is None}
    tasks = {name: {"generate": None} for name, task in config.tasks.items() if task.generate is None}
    train = {key: value for key, value in _TRAIN_DEFAULTS.items() if getattr(config.train, key) == value}
    return {"model": model, "tasks": tasks, "train": train}


def former_meanings(
    config: Config, run: RunFolder | None, tasks: Mapping[str, TaskConfig], log: Path
) -> dict[str, Any]:
    """Returns what each null and `auto` in the stored config meant. `tasks` says where the data is today.

    The load-balancing loss had the model's coefficient itself, not that times the experts that a token chooses. Names
    of special tokens became those tokens, which in a chat was a fault, but elsewhere is still a choice. The
    precision on a CPU was always fp32, and only the `log` says for certain where the run was.
    """
    model = config.model
    if run is not None and run.model.exists():
        model = ModelConfig(path=str(run.model / "config.json"))
    architecture, has_template = load_architecture(model), bool(load_tokenizer(model).chat_template)
    is_stated = config.train.balance_coefficient is None and layer_settings(architecture) is None
    unset = [name for name, task in config.tasks.items() if task.special_tokens is None and name in tasks]
    plain = [name for name in unset if not (has_template and _is_chat(name, tasks[name]))]
    train: dict[str, Any] = {"balance_coefficient": stated_balance_coefficient(architecture)} if is_stated else {}
    if config.train.precision == "auto" and _ran_on_cpu(config.train.device, log):
        train["precision"] = "fp32"
    if run is not None and config.train.warmup_steps is None:  # it stays if the run is made longer
        train["warmup_steps"] = warmup_steps(config.train)
    return {"train": train, "tasks": {name: {"special_tokens": "keep"} for name in plain}}


def _ran_on_cpu(device: str, log: Path) -> bool:
    with suppress(OSError):
        if found := _PLACEMENT.search(log.read_text(encoding="utf-8", errors="replace")):
            return found[1] == "cpu"
    return not torch.cuda.is_available() if device == "auto" else device.startswith("cpu")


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


@dataclass(frozen=True)
class Format1Data:
    """Format 1 has only a fingerprint of a task's tokens, and later releases make other tokens of some data.

    So a different fingerprint proves nothing. The evidence, best first: today's tokens give that fingerprint under the
    old holdout; the old token cache names its entries after the data's content; no correction can reach data of this
    kind; the number of examples.
    """

    config: Config
    spec: ModelSpec
    task: Task
    folder: RunFolder
    checkpoint: Checkpoint

    def judge(self, changed: list[str]) -> tuple[list[str], str]:
        """Takes the sides with another fingerprint, and returns those that were edited and a sentence on any doubt."""
        doubt = ""
        for side in self.task.sources:
            if not set(self._served_by(side)) & set(changed) or self._only_holdout_moved(side):
                continue
            if not self._has_same_tokenizer():
                return [side], ""
            if entries := [entry for entry in self.config.cache.glob(f"{_CACHE}/*/") if self._was_used(entry, side)]:
                if not {entry.name for entry in entries} & self._entry_names(side):
                    return [side], f" If neither has, delete {entries[0]}, which says so."
            elif not self._may_be_corrected(side) or self._has_other_count(side):
                return [side], ""
            else:
                doubt = _UNKNOWN
        return [], doubt

    @property
    def _settings(self) -> TaskConfig:
        return self.config.tasks[self.task.name]

    def _served_by(self, source: str) -> list[str]:
        return ["train", "eval"] if self._settings.eval is None else [source]

    def _is_as_saved(self, source: str, fingerprints: list[str]) -> bool:
        return fingerprints == [self.checkpoint.state["data"][self.task.name][s] for s in self._served_by(source)]

    def _members(self, source: str, groups: np.ndarray, is_kept: np.ndarray) -> list[np.ndarray]:
        """Returns the rows of each side that this source served, as they were chosen then."""
        held = np.ones(len(groups), bool)
        if self._settings.eval is None:
            held = _held_out(groups, is_kept, self._settings.holdout)
        evaluated = held & (np.cumsum(held & is_kept) <= (self.config.eval.max_examples or len(groups)))
        return [~held, evaluated] if self._settings.eval is None else [evaluated if source == "eval" else held]

    def _only_holdout_moved(self, source: str) -> bool:
        if (whole := self.task.whole) is None or source != "train":
            return False
        is_kept = np.zeros(len(whole.row_groups), bool)
        is_kept[whole.kept_rows] = True
        sides = self._members(source, whole.row_groups, is_kept)
        return self._is_as_saved(source, [whole.view(members).fingerprint for members in sides])

    def _has_same_tokenizer(self) -> bool:
        old, new = load_tokenizer(ModelConfig(path=str(self.folder.model))), self.spec.tokenizer
        return old.get_vocab() == new.get_vocab() and old.chat_template in (None, new.chat_template)

    def _was_used(self, entry: Path, source: str) -> bool:
        with suppress(OSError, ValueError, KeyError):
            manifest, rows = json.loads((entry / "manifest.json").read_bytes()), np.fromfile(entry / "rows.bin", _ROW)
            tokens, is_kept = (manifest["tokens.bin"] + manifest["is_target.bin"]).encode(), rows["length"] > 0
            views = [rows[members & is_kept] for members in self._members(source, rows["group"], is_kept)]
            parts = [tokens * bool(len(view)) + view["start"].tobytes() + view["length"].tobytes() for view in views]
            return self._is_as_saved(source, [hashlib.sha256(part).hexdigest() for part in parts])
        return False

    def _entry_names(self, source: str) -> set[str]:
        """Returns the names that today's data would have had, as pairs or documents and as chats."""
        saved = parse_yaml(self.folder.config.read_text(encoding="utf-8"), str(self.folder.config))
        settings = {key: value for key, value in saved["tasks"][self.task.name].items() if key in _SETTINGS}
        tokenizer = tokenizer_digest(self.spec.tokenizer)
        identity = [self.task.sources[source], settings, tokenizer, self.config.train.seq_len]
        texts = (json.dumps(each, sort_keys=True) for each in (identity, [*identity, _CHAT_RULES]))
        return {hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts}

    def _may_be_corrected(self, source: str) -> bool:
        settings, tokenizer, kind = self._settings, self.spec.tokenizer, self._kind(source)
        if kind not in _MISREAD:  # typed columns
            return True
        patterns = _MISREAD[kind] + [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values()]
        templates = (settings.prompt or "") + (settings.response or "") + (settings.text or "")
        if any(token in templates for token in tokenizer.all_special_tokens):
            return True
        if tokenizer.chat_template and settings.chat and settings.text is None and kind != "text":
            if settings.prompt is not None or settings.messages is not None:
                return True
            patterns.append("(?i:messages)")
        misread = re.compile("|".join(patterns) or "(?!)")
        # Its digest has a plain format, so it is one file, though a list or a folder may name it today.
        (shard,) = open_source(getattr(settings, source), settings, f"tasks.{self.task.name}.{source}", []).shards
        with shard.file.open() as stream, TextIOWrapper(stream, settings.encoding, errors="replace") as lines:
            return any(map(misread.search, lines))

    def _kind(self, source: str) -> str:
        return self.task.sources[source].partition(":")[0]

    def _has_other_count(self, source: str) -> bool:
        """Allows for corrections, which add a table's last row and move long or empty records across the limit."""
        state, name, limit = self.checkpoint.state, self.task.name, self.config.eval.max_examples
        store, evaluated = self.task.eval, state["scores_before"][name]["examples"]
        old, is_at_least = 0, False
        if "eval" in self._served_by(source):
            old, is_at_least = evaluated, evaluated == limit
        if source == "train":
            epochs = self.folder.metrics.line(self.checkpoint.step).get(f"train/epochs/{name}")
            if not epochs or self.task.whole is None:
                return False
            store, old = self.task.whole, old + round(state["mixture"]["taken"][name] / epochs)
        is_long = store.lengths > (self.config.train.seq_len or 0) // 2
        slack = int(is_long.sum()) + store.num_dropped + (self._kind(source) in ("csv", "tsv"))
        return old - len(store) > slack or (len(store) - old > slack and not is_at_least)


def _held_out(groups: np.ndarray, is_kept: np.ndarray, share: float) -> np.ndarray:
    """Format 1 held out the distinct records with the lowest hashes."""
    for candidates in (groups, groups[is_kept]) if share and is_kept.any() else ():
        distinct = np.unique(candidates)
        held = groups < distinct[min(max(round(share * len(distinct)), 1), _MOST_HELD_OUT, len(distinct) - 1)]
        if 0 < (held & is_kept).sum() < is_kept.sum():
            return held
    return np.zeros(len(groups), bool)
