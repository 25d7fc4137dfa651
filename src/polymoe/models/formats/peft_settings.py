"""The `adapter_config.json` of a PEFT adapter, from whichever tool: its base, its scales, and what rules it out."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from polymoe.errors import UserError, brief
from polymoe.models.internals import blamed_on

T = TypeVar("T")

# Every tensor's name has the first, and that of trained token rows ends in the second.
PREFIX, DELTA = "base_model.model.", ".token_adapter.trainable_tokens_delta"

_MERGE_IT = "Merge it into its base with PEFT, and give that model instead."
# With one of these, the model is more than its base plus the factors' product.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The others, such as PiSSA, OLoRA and LoftQ, change the base's weights as the adapter is made or loaded.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterSettings(BaseModel):
    """The defaults are PEFT's."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_version: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @classmethod
    def read(cls, source: str) -> "AdapterSettings":
        """`source` is an adapter's folder or hub name."""
        file = find_file(source, ADAPTER_CONFIG_NAME)
        assert file is not None
        with blamed_on(f"model.path: cannot read {file}", "Restore that file."):
            values = dict(json.loads(file.read_bytes()))
            _require_plain_lora(values, source)
            return cls.model_validate(values)

    def base(self, source: str) -> str:
        """PEFT records a relative path as it was typed, so it may be from here, from the adapter or from beside it."""
        fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG_NAME} to the base's folder or hub name."
        if not (name := self.base_model_name_or_path):
            raise UserError(f"model.path: the adapter {source} names no base. {fix}")
        folders = [Path.cwd(), *((Path(source), Path(source).parent) if Path(source).is_dir() else ())]
        if found := next((folder / name for folder in folders if (folder / name / "config.json").is_file()), None):
            return str(found.resolve())
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"model.path: the base of the adapter {source}, {name}, is gone. {fix}")
        if self.revision not in (None, "main"):
            raise UserError(
                f"model.path: the adapter {source} is for revision {self.revision!r} of {name}. Download that. {fix}"
            )
        return name

    def rank(self, name: str) -> int:
        return _by_pattern(self.rank_pattern, name, self.r)

    def scale(self, name: str | None = None) -> float:
        """Returns that of a module or parameter, or else the usual one."""
        rank = self.rank(name) if name else self.r
        alpha = _by_pattern(self.alpha_pattern, name, self.lora_alpha) if name else self.lora_alpha
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def flips(self, is_transposed: bool) -> bool:
        """Tells whether this version of PEFT took a stack's outputs for its inputs, and so trained the transpose.

        A config without a version is polymoe's, or from before transformers had experts modules that PEFT got wrong.
        """
        return self._version == (0, 19, 0) or ((0,) < self._version < (0, 19, 0) and not is_transposed)

    @property
    def flips_own_module(self) -> bool:
        """Tells the same of a stack that was a module's only weight."""
        return self._version < (0, 19, 1)

    @property
    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.peft_version or "")[:3]))


def find_file(source: str, name: str) -> Path | None:
    """`source` is a folder or a hub name."""
    if Path(source).is_absolute():
        return file if (file := Path(source) / name).is_file() else None
    with suppress(OSError, ValueError):
        return Path(str(cached_file(source, name)))
    return None


def misfit(source: str, base: str, reason: str) -> UserError:
    return UserError(
        f"model.path: the adapter {source} is for another base than {base}, which it names: {reason}. Set "
        f"base_model_name_or_path in its {ADAPTER_CONFIG_NAME} to the model that it was trained on."
    )


def unsupported(source: str, what: str) -> UserError:
    return UserError(f"model.path: the adapter {source} {what}, which polymoe's LoRA cannot hold. {_MERGE_IT}")


def _require_plain_lora(values: dict[str, Any], source: str) -> None:
    found = [key for key in _VARIANTS if values.get(key)]
    if values.get("peft_type") != "LORA":
        found = ["peft_type"]
    elif values.get("init_lora_weights") not in _PLAIN_INITS:
        found = ["init_lora_weights"]
    for key in found:
        raise UserError(
            f"model.path: the adapter {source} has {key} {brief(values.get(key))}, and polymoe can go on only from "
            f"plain LoRA on an unchanged base. {_MERGE_IT}"
        )


def _by_pattern(patterns: dict[re.Pattern[str], T] | None, name: str, default: T) -> T:
    matches = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key.pattern})$", name))
    return next(matches, default)
