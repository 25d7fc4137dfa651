"""Starts a job from a PEFT adapter, on the base that it names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from polymoe.config import Config, ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture, load_tokenizer, require_blocks
from polymoe.models.fingerprints import weights_sample
from polymoe.models.formats.peft_reading import AdapterTensors
from polymoe.models.formats.peft_settings import AdapterSettings, find_file, misfit
from polymoe.models.internals import blamed_on
from polymoe.models.loading import load_model
from polymoe.run.model_spec import ModelSpec
from polymoe.run.start.record import Start, is_adapter
from polymoe.run.start.settings import on_base_of, require_room_for, require_same_tokens
from polymoe.store.files import file_digest
from polymoe.store.versioned import read_versioned, write_versioned

# PEFT knows a base only by its name, so an export says in this file which weights that was, and how they were held.
_BASE_FILE = "polymoe_base.json"


def note_base(adapter: Path, settings: ModelConfig) -> None:
    assert settings.lora is not None
    dropout = settings.lora.dropout  # which PEFT's config cannot hold beside factors on experts
    values = {"sample": weights_sample(str(settings.path)), "quantize": settings.quantize, "dropout": dropout}
    write_versioned(adapter / _BASE_FILE, values)


def from_adapter(config: Config) -> ModelSpec:
    asked, path = config.model, str(config.model.path)
    adapter = AdapterSettings.read(path)
    base, file = adapter.base(path), find_file(path, _BASE_FILE)
    noted = read_versioned(file, "Restore or delete it.") if file else {}
    own_tokenizer = path if find_file(path, "tokenizer_config.json") else None
    plain = {"path": base, "config": asked.config, "tokenizer": asked.tokenizer or own_tokenizer}
    settings = asked.model_copy(update=plain | {"lora": None, "upcycle": None, "quantize": None, "new_tokens": []})

    try:
        if is_adapter(base):  # transformers would load that adapter with it
            raise UserError("it has an adapter too. Keep the whole model in a folder of its own, and name that.")
        architecture = load_architecture(settings)
        with torch.device("meta"):
            skeleton = load_model(settings, architecture, dtype=torch.float32, seed=0, blank=True)
        require_blocks(skeleton, "model.path")
    except UserError as error:
        reason = str(error).removeprefix("model.path: ")
        raise UserError(
            f"model.path: cannot use {base}, which the adapter {path} names as its base: {reason}"
        ) from error
    # With another tokenizer than its own, the adapter's rows may be those of the config's new tokens.
    named = [] if settings.tokenizer == path else asked.new_tokens
    tokenizer = load_tokenizer(settings.model_copy(update={"new_tokens": named}))
    tensors = AdapterTensors(path, adapter, base, skeleton, len(tokenizer))
    new_tokens = [*named, *tokenizer.convert_ids_to_tokens(tensors.new_tokens)]
    lora = tensors.lora.model_copy(update={"dropout": noted.get("dropout", tensors.lora.dropout)})
    found = {"lora": lora, "quantize": noted.get("quantize"), "new_tokens": new_tokens}
    require_room_for(settings := settings.model_copy(update=found), asked)

    generation = path if find_file(path, GENERATION_CONFIG_NAME) else None
    with blamed_on(f"model.path: cannot read {path}", f"Restore its {GENERATION_CONFIG_NAME}."):
        sampling = GenerationConfig.from_pretrained(generation) if generation else None
    spec = ModelSpec.read(on_base_of(settings, asked), config.train.seed, generation)
    if own_tokenizer and asked.tokenizer:
        _require_tokens_of(path, spec)
    source = _AdapterSource(path, base, tensors, noted.get("sample"), sampling, spec.stop_tokens)
    if Path(base).is_absolute():  # a base on the hub may be yet to download
        source.verify(0, 1)
    description = f"The starting point is the adapter {path}, for {base}."
    start = Start(path, file_digest(tensors.file), description, spec.settings, config.output, source=source)
    return replace(spec, start=start)


def _require_tokens_of(path: str, spec: ModelSpec) -> None:
    try:
        own = load_tokenizer(ModelConfig(path=path))
    except UserError:  # model.tokenizer stands in for one that cannot be read
        return
    require_same_tokens(own, spec.tokenizer, path)


@dataclass(frozen=True)
class _AdapterSource:
    path: str
    base: str
    tensors: AdapterTensors
    sample: int | None  # of the weights that it was trained on
    generation_config: GenerationConfig | None
    stop_tokens: frozenset[int]

    def verify(self, part: int, parts: int) -> None:
        if part == 0 and self.sample is not None and weights_sample(self.base) not in (None, self.sample):
            raise misfit(self.path, self.base, f"the weights there differ from those that its {_BASE_FILE} notes")

    def fill(self, module: Any) -> None:
        self.tensors.fill(module)
        module.generation_config = self.generation_config or module.generation_config

    def origin(self) -> tuple[list[int], None]:
        return sorted(self.stop_tokens), None
