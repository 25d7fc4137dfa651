"""Starts a job from the last checkpoint of a run."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymoe.config import Config, ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture
from polymoe.models.fingerprints import architecture_changes, architecture_values, frozen_fingerprint
from polymoe.models.formats.base_checkpoint import BaseCheckpoint
from polymoe.models.formats.config_files import is_of_training
from polymoe.models.lora import ROWS, adapted_weights, trained_tokens
from polymoe.models.new_tokens import start_new_tokens
from polymoe.run.checkpoint.origin import read_origin
from polymoe.run.checkpoint.provenance import other_weights_error
from polymoe.run.checkpoint.saved_model import SavedModel, expert_shares, model_tensors
from polymoe.run.checkpoint.tensor_files import load_tensors, stored_shapes
from polymoe.run.model_spec import ModelSpec
from polymoe.run.start.record import Start
from polymoe.run.start.settings import on_base_of, require_room_for, require_same_tokens, scale_of
from polymoe.store.versioned import to_json


def from_run(config: Config) -> ModelSpec:
    asked, path = config.model, str(config.model.path)
    saved = SavedModel.open(Path(path))
    (settings, base), old, checkpoint = saved.started_with(), saved.spec, saved.checkpoint
    require_room_for(settings, asked)
    _require_same_function(old, asked)
    is_drawn = settings.lora is not None and (settings.from_scratch or settings.upcycle is not None)
    seed = old.seed if is_drawn else config.train.seed
    spec = ModelSpec.read(on_base_of(old.settings, asked), seed, str(saved.folder.model))
    if asked.tokenizer:
        require_same_tokens(old.tokenizer, spec.tokenizer, path)

    what = "all its weights" if settings.lora is None else f"its adapters for {base or 'a random base'}"
    start = Start(
        path,
        hashlib.sha256(to_json(checkpoint.checksums).encode()).hexdigest(),
        f"The starting point is step {checkpoint.step} of the run {path}, with {what}.",
        on_base_of(settings.model_copy(update={"path": base or settings.path}), asked),
        config.output,
        seed if is_drawn else None,
        saved.moves_correction_bias,
        _RunSource(saved, spec),
    )
    return replace(spec, start=start)


def _require_same_function(old: ModelSpec, asked: ModelConfig) -> None:
    if not asked.config:
        return
    new = load_architecture(old.settings.model_copy(update={"config": old.settings.config | asked.config}))
    changes = architecture_changes(architecture_values(old.architecture), architecture_values(new), all_keys=True)
    for key, before, now in changes:
        if not is_of_training(key.rpartition(".")[2]):
            raise UserError(
                f"model.config.{key}: found {now!r}, but {asked.path} was trained with {before!r}. Remove it, or "
                "export the run with `polymoe export` and give that model as model.path."
            )


@dataclass(frozen=True)
class _RunSource:
    saved: SavedModel
    spec: ModelSpec  # of the new job

    def verify(self, part: int, parts: int) -> None:
        self.saved.verify(part, parts)

    @torch.no_grad()
    def fill(self, module: Any) -> None:
        """A larger rank or vocabulary has the source's values first."""
        old, new, checkpoint = self.saved.spec.settings.lora, self.spec.settings.lora, self.saved.checkpoint
        self.saved.adapt(module)
        stored, shares, tensors = stored_shapes(checkpoint), expert_shares(module), model_tensors(module)
        if old is None:
            self.saved.mark_trained(module)
        else:
            self._require_base(module)
            tensors = {key: tensor for key, tensor in tensors.items() if key in stored}
            self._fill_rows(module, {key: tensors.pop(key) for key in list(tensors) if f".{ROWS}." in key}, stored)
        corners = {key: tensor[tuple(map(slice, stored.get(key, ())))] for key, tensor in tensors.items()}
        for key in (key for key in tensors if old is None and corners[key].shape != tensors[key].shape):
            tensors[key].zero_()  # the model was built blank
        load_tensors(corners, checkpoint, shares)
        if old is not None and new is not None:
            for adapter in adapted_weights(module).values():
                adapter.b.mul_(scale_of(old) / scale_of(new))
        elif tokens := self.spec.new_tokens:
            known = len(self.saved.spec.tokenizer)
            fresh = {token: pieces for token, pieces in tokens.pieces.items() if token >= known}
            start_new_tokens(module, replace(tokens, pieces=fresh), fill=True)

    def _fill_rows(self, module: Any, own: dict[str, Tensor], stored: dict[str, torch.Size]) -> None:
        """The job may train the rows of more tokens."""
        if not own:
            return
        theirs = {key: tensor.new_empty(stored[key]) for key, tensor in own.items()}
        load_tensors(theirs, self.saved.checkpoint)
        tokens = next(tensor for key, tensor in theirs.items() if key.endswith(".tokens"))
        places = torch.searchsorted(torch.tensor(trained_tokens(module)), tokens)
        for key, tensor in own.items():
            tensor[places] = theirs[key]

    def _require_base(self, module: Any) -> None:
        """Format 1 has no digest of the base's files. Its fingerprint is of the model as that run held it."""
        state, old = self.saved.checkpoint.state, self.saved.spec
        if state.get("base", {}).get("weights") or old.settings.quantize != self.spec.settings.quantize:
            return
        layers = module.get_input_embeddings(), module.get_output_embeddings()
        tables = {weight: weight.data for layer in layers for weight in layer.parameters(recurse=False)}
        for weight, whole in tables.items():
            weight.data = whole[: old.vocab_size]
        fingerprint = frozen_fingerprint(module)
        for weight, whole in tables.items():
            weight.data = whole
        if fingerprint != state["frozen_weights"]:
            raise other_weights_error(old, self.saved.checkpoint)

    def origin(self) -> tuple[list[int], BaseCheckpoint | None]:
        settings, base = self.saved.started_with()
        origin = read_origin(self.saved.folder.model, self.saved.spec, settings, None if settings.lora else base)
        return origin.end_tokens, origin.base
