"""A model with `polymoe.MoE` layers that no stock class can hold, as a folder.

Its `model_type` is "polymoe". With the dense model's own type, transformers would load it with random feed-forward
blocks and only warn.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model
from transformers import GenerationConfig
from transformers.utils import cached_file

from polymoe.parallel.state_dict import holds_a_part, partial_save_error
from polymoe.store.versioned import require_known_format, write_versioned

MODEL_TYPE = "polymoe"
_WEIGHTS = "model.safetensors"


def save_own_model(model: Any, save_directory: str | Path, **_: Any) -> None:
    """It stands in for such a model's `save_pretrained`."""
    if holds_a_part(model):
        raise partial_save_error()
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    model.generation_config.to_json_file(folder / "generation_config.json")
    save_own_files(model, folder, model.config.to_dict())


def save_own_files(model: Any, folder: Path, config: dict[str, Any]) -> None:
    write_versioned(folder / "config.json", {"model_type": MODEL_TYPE, "base": config})
    save_model(model, str(folder / _WEIGHTS))


def unwrap_config(values: dict[str, Any], source: str) -> dict[str, Any]:
    if values.get("model_type") != MODEL_TYPE:
        return values
    require_known_format(values["format"], source)
    return values["base"]


def load_own_weights(model: Any, source: str) -> None:
    load_model(model, str(cached_file(source, _WEIGHTS)))
    model.generation_config = GenerationConfig.from_pretrained(source)
