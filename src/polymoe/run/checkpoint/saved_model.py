"""The model's part of a run folder: its definition, and the weights that a checkpoint holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from polymoe.config import Config, ModelConfig, load_config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.models.fingerprints import frozen_fingerprint
from polymoe.models.language_model import LanguageModel
from polymoe.models.lora import ROWS, add_token_rows, has_lora, trained_tokens, untrained_tokens
from polymoe.models.pretrained import untie_head
from polymoe.models.routers import store_biases_as_buffers
from polymoe.nn.local_experts import LocalExperts, local_experts, split_weights
from polymoe.ranks.failures import failing_together
from polymoe.run.checkpoint.origin import save_origin
from polymoe.run.checkpoint.provenance import (
    has_frozen_base,
    other_weights_error,
    require_same_architecture,
    require_same_weights,
)
from polymoe.run.checkpoint.resume import require_unedited
from polymoe.run.checkpoint.tensor_files import load_tensors, stored_shapes
from polymoe.run.config_changes import moved_along
from polymoe.run.model_spec import ModelSpec
from polymoe.run.placement import Placement
from polymoe.run.start.record import Start, is_start
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

_NAMED_TOKENS = 20


def model_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns all but the base under LoRA, and a tied weight once. Some families keep state in frozen parameters."""
    is_full = not has_lora(module)
    weights = {name: weight for name, weight in module.named_parameters() if is_full or weight.requires_grad}
    persistent = module.state_dict().keys()
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in persistent}
    return {f"model.{name}": tensor.detach() for name, tensor in (weights | buffers).items()}


def placed_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Returns `model_tensors` as parts of whole tensors, so that a checkpoint fits any number of ranks."""
    model.parallel.reshard()
    return {key: model.parallel.whole(key.removeprefix("model."), t) for key, t in model_tensors(model.module).items()}


def optimizer_tensors(model: LanguageModel, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {key: t for key, t in model.parallel.state_dict(optimizer).items() if key.startswith("optimizer.")}


def expert_shares(module: nn.Module) -> dict[str, LocalExperts]:
    """Returns the part that this rank has of each stack of experts. Experts in a list keep their names instead."""
    return {
        f"model.{place}.{name}": share
        for place, experts in module.named_modules()
        if (share := local_experts(experts)) is not None and not isinstance(experts, nn.ModuleList)
        for name in split_weights(experts)
    }


def save_model_folder(folder: RunFolder, module: Any, spec: ModelSpec, tasks: Sequence[Task]) -> None:
    with folder.writing_model() as draft:
        module.config.save_pretrained(draft)
        spec.tokenizer.save_pretrained(draft)
        # Unlike save_pretrained, this does not refuse the contradictory settings that some published models have.
        module.generation_config.to_json_file(draft / "generation_config.json")
        save_origin(draft, spec, tasks)


def learn_untrained_tokens(module: Any, tokenizer: Any, tasks: Sequence[Task]) -> None:
    """Under LoRA, a new run frees the rows of the added tokens that the tasks teach and the base never learnt."""
    if has_lora(module):
        ends = {token for task in tasks for token in task.train.end_tokens}
        taught = {token for task in tasks for token in task.train.target_tokens}
        if tokens := untrained_tokens(module, ends | (taught & set(tokenizer.added_tokens_decoder))):
            add_token_rows(module, tokens)


def describe_token_rows(module: Any, tokenizer: Any) -> str | None:
    if not (tokens := trained_tokens(module)):
        return None
    names = ", ".join(map(str, tokenizer.convert_ids_to_tokens(tokens[:_NAMED_TOKENS])))
    others = f" and {len(tokens) - _NAMED_TOKENS:,} more tokens" if len(tokens) > _NAMED_TOKENS else ""
    return f"The base never learnt {names}{others}, so these rows of the embedding and the head train too."


def _started_with(folder: RunFolder, config: Config, start: Start | None) -> tuple[ModelConfig, str | None]:
    settings, output = (start.settings, start.output) if start else (config.model, config.output)
    if settings.from_scratch:
        return settings, None
    places = [str(settings.path), moved_along(str(settings.path), output, folder.path)]
    # The config names the source, unless a user has put the base's new place there.
    if start and (path := str(config.model.path)) != start.path and not is_start(path):
        places.insert(0, path)
    return settings, next((place for place in places if not Path(place).is_absolute() or Path(place).exists()), None)


@dataclass(frozen=True)
class SavedModel:
    """A run's model at one checkpoint. Only LoRA needs anything from outside the run folder: its base."""

    folder: RunFolder
    checkpoint: Checkpoint
    spec: ModelSpec

    @classmethod
    def open(cls, run: Path, best: bool = False) -> "SavedModel":
        folder = RunFolder(run.absolute())
        checkpoint = folder.checkpoint(best)
        require_unedited(folder)
        config, start = load_config(folder.config), Start.read(checkpoint)
        settings, base = _started_with(folder, config, start)
        in_folder: dict[str, Any] = {"tokenizer": str(folder.model)}
        if not has_frozen_base(settings):
            in_folder |= {"path": str(folder.model / "config.json"), "config": {}}
        elif base is not None:
            in_folder["path"] = base
        else:
            raise UserError(
                f"{folder.config}: the adapters' base, {settings.path}, is gone. Set model.path there to its new place."
            )
        seed = config.train.seed if start is None or start.base_seed is None else start.base_seed
        spec = replace(ModelSpec.read(settings.model_copy(update=in_folder), seed, str(folder.model)), start=start)
        if has_frozen_base(settings):
            require_same_architecture(spec, folder, checkpoint)
        return cls(folder, checkpoint, spec)

    def started_with(self) -> tuple[ModelConfig, str | None]:
        """Returns the `model` section, as if it had named the base itself, and where that base is now."""
        return _started_with(self.folder, load_config(self.folder.config), self.spec.start)

    @property
    def moves_correction_bias(self) -> bool:
        start = self.spec.start
        return self.checkpoint.state["moves_correction_bias"] or (start is not None and start.has_moved_biases)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Reads every byte, also of a frozen base. Processes that see the same files may each take a part."""
        self.checkpoint.verify_contents(part, parts)
        if part == 0:
            require_same_weights(self.spec, self.checkpoint)

    def load(self, dtype: torch.dtype, streamed: bool = False) -> Any:
        """Returns the whole model, on the CPU of this process alone. `streamed` is for a packed base."""
        self.verify()
        module = self.adapt(self.spec.build(dtype, blank=self.spec.settings.lora is None, streamed=streamed))
        if has_lora(module) and not streamed:  # a run on a packed base always has the digest of its files
            self._require_base(frozen_fingerprint(module))
        load_tensors(model_tensors(module), self.checkpoint)
        return module

    def place(self, placement: Placement, tasks: Sequence[str] = ()) -> LanguageModel:
        """All ranks call this together, once the checkpoint is verified. Each reads only its own share."""
        is_full = self.spec.settings.lora is None
        module = placement.build(self.spec, blank=is_full)
        with failing_together(placement.world, "loading the checkpoint"):
            self.adapt(module)
            if is_full:  # before placing, which tries the model out
                load_tensors(model_tensors(module), self.checkpoint, expert_shares(module))
                self.mark_trained(module)
        model = placement.place(module, tasks)
        if not is_full:
            with failing_together(placement.world, "loading the adapters"):
                self._require_base(model.fingerprint)
                load_tensors(placed_tensors(model), self.checkpoint)
        return model

    def _require_base(self, fingerprint: str) -> None:
        if fingerprint != self.checkpoint.state["frozen_weights"]:
            raise other_weights_error(self.spec, self.checkpoint)

    def mark_trained(self, module: Any) -> None:
        """A family's constructor may freeze a weight that `from_pretrained` lets a full run train."""
        stored = stored_shapes(self.checkpoint)
        for name, weight in module.named_parameters():
            weight.requires_grad_(f"optimizer.{name}.step" in stored)

    def adapt(self, module: Any) -> Any:
        """Gives a newly built model the parts that the checkpoint has."""
        module.generation_config = GenerationConfig.from_pretrained(self.folder.model)
        if self.moves_correction_bias:
            store_biases_as_buffers(module)
        stored = stored_shapes(self.checkpoint)
        head = next(name for name, part in module.named_modules() if part is module.get_output_embeddings())
        if f"model.{head}.weight" in stored:  # a tied weight is stored once, as the embedding
            untie_head(module)
        if (key := f"model.{head}.{ROWS}.tokens") in stored:
            load_tensors(tokens := {key: torch.empty(stored[key], dtype=torch.long)}, self.checkpoint)
            add_token_rows(module, tokens[key].tolist())
        return module
