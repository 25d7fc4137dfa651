"""Edits to the JSON of a model's configs, which keep them true of an export and leave all else as it was."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from polymoe.models.architecture import token_list
from polymoe.models.formats.weight_files import WEIGHTS_SETTING

_Json = dict[str, Any]
_PREDICTION_LAYERS = re.compile(r"num_(nextn_predict|mtp)_(layers|modules)|mtp_num_(hidden_)?layers")
_OF_TRAINING = re.compile(r".*(dropout|jitter|_loss_).*|initializer_range|output_router_logits|use_cache")
# Loading and saving fill these in, correct them or drop them.
_OF_LOADING = (
    "_name_or_path",
    "architectures",
    "dtype",
    "tie_word_embeddings",
    "transformers_version",
    WEIGHTS_SETTING,
)


def is_of_training(setting: str) -> bool:
    """Such a setting leaves a trained model's outputs as they are."""
    return _OF_TRAINING.fullmatch(setting) is not None


def parse(config: _Json) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    values = json.loads(
        json.dumps(config), object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part
    )
    return CONFIG_MAPPING[config["model_type"]].from_dict(values)


def describes(base: Any, loaded: Any) -> bool:
    """Tells whether a base's config is that of a model that was loaded from it, which may be only its text model."""
    found, actual = (json.loads(part.get_text_config().to_json_string(use_diff=False)) for part in (base, loaded))
    return all(key in _OF_LOADING or is_of_training(key) or actual.get(key) == found[key] for key in found)


def read_json(path: Path) -> _Json:
    return json.loads(path.read_bytes())


def write_json(path: Path, values: _Json) -> None:
    """Drops `auto_map`, which names code that an export does not have."""
    for section in _sections(values):
        section.pop("auto_map", None)
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _sections(values: _Json) -> Iterator[_Json]:
    yield values
    for key, inner in values.items():
        if key.endswith(("_config", "_processor", "feature_extractor")) and isinstance(inner, dict):
            yield from _sections(inner)


def set_dtype(config: _Json, name: str) -> None:
    for section in _sections(config):
        section.update({key: name for key in ("dtype", "torch_dtype") if section.get(key)})
    if not config.get("torch_dtype"):
        config["dtype"] = name


def set_vocabulary(config: _Json, size: int) -> None:
    text = config.get("text_config") or config
    for section in (text, config) if "vocab_size" in config else (text,):
        section["vocab_size"] = size


def set_untied(config: _Json) -> None:
    parsed = parse(config)
    if any(getattr(part, "tie_word_embeddings", False) for part in (parsed, parsed.get_text_config())):
        for section in (config, config.get("text_config") or config):
            section["tie_word_embeddings"] = False


def disclaim_prediction_layers(config: _Json) -> None:
    """transformers never builds the layers for multi-token prediction, and some configs claim one by default."""
    for section in (config, config.get("text_config") or config):
        kind: Any = CONFIG_MAPPING[section["model_type"]] if section.get("model_type") in CONFIG_MAPPING else object
        given = [key for key in section if _PREDICTION_LAYERS.fullmatch(key)]
        by_default = [key for key in dir(kind) if _PREDICTION_LAYERS.fullmatch(key) and getattr(kind, key)]
        section.update({key: 0 for key in given or by_default if section.get(key, True)})


def stop_tokens(settings: _Json) -> list[int]:
    return token_list(settings.get("eos_token_id"))


def add_stop_tokens(settings: _Json, tokens: Collection[int]) -> None:
    """They follow those that it has, since `generate` pads with the first."""
    if new := sorted(set(tokens) - set(stop_tokens(settings))):
        every = stop_tokens(settings) + new
        settings["eos_token_id"] = every if len(every) > 1 else every[0]


def add_stop_tokens_to_config(config: _Json, tokens: Collection[int], loaded: Any) -> None:
    """`loaded` is the same config as an object, which knows the defaults."""
    text, text_values = loaded.get_text_config(), config.get("text_config") or config
    field = getattr(type(text), "__dataclass_fields__", {}).get("eos_token_id")
    if field is not None and "list" not in str(field.type):
        return  # such a class refuses several, and `generate` reads the generation config
    if (default := getattr(text, "eos_token_id", None)) is not None:
        text_values.setdefault("eos_token_id", default)
    for section in (text_values, config) if "eos_token_id" in config else (text_values,):
        add_stop_tokens(section, tokens)
