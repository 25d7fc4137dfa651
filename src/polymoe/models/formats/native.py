"""polymoe's native format, for a model with `polymoe.MoE` layers that no stock class can hold.

Its `model_type` is "polymoe". With the dense model's type, transformers would load it with random feed-forward
blocks and only warn.
"""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model
from transformers import GenerationConfig
from transformers.utils import cached_file

from polymoe.parallel.state_dict import holds_a_part, partial_save_error
from polymoe.store.versioned import require_known_format, write_versioned

_MODEL_TYPE = "polymoe"
_WEIGHTS = "model.safetensors"


def use_native_format(model: Any) -> None:
    """Replaces the model's `save_pretrained`, which would write a folder that passes for the dense model's."""
    model.save_pretrained = partial(_save_pretrained, model)


def _save_pretrained(model: Any, save_directory: str | Path, **_: Any) -> None:
    if holds_a_part(model):
        raise partial_save_error()
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    model.generation_config.to_json_file(folder / "generation_config.json")
    save_native(model, folder, model.config.to_dict())


def save_native(model: Any, folder: Path, config: dict[str, Any]) -> None:
    write_versioned(folder / "config.json", {"model_type": _MODEL_TYPE, "base": config})
    save_model(model, str(folder / _WEIGHTS))


def unwrap_config(values: dict[str, Any], source: str) -> dict[str, Any]:
    if values.get("model_type") != _MODEL_TYPE:
        return values
    require_known_format(values["format"], source)
    return values["base"]


def load_native_weights(model: Any, source: str) -> None:
    load_model(model, str(cached_file(source, _WEIGHTS)))
    model.generation_config = GenerationConfig.from_pretrained(source)
