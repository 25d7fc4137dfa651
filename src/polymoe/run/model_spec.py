"""A model before its weights are loaded, and the tasks tokenised for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polymoe.config import Config, ModelConfig
from polymoe.data import Task, prepare_tasks
from polymoe.errors import UserError, suggest
from polymoe.models.architecture import is_packed, load_architecture, load_stop_tokens, load_tokenizer
from polymoe.models.generation import position_limit
from polymoe.models.loading import load_model
from polymoe.models.new_tokens import NewTokens
from polymoe.models.upcycling import layer_settings
from polymoe.run.start.record import Start


@dataclass(frozen=True)
class ModelSpec:
    settings: ModelConfig
    architecture: Any
    tokenizer: Any
    seed: int
    stop_tokens: frozenset[int]
    new_tokens: NewTokens | None = None
    start: Start | None = None  # if `model.path` is a run or an adapter, whose base `settings` then describe

    @classmethod
    def read(cls, settings: ModelConfig, seed: int, generation: str | None = None) -> "ModelSpec":
        """`generation` is the folder of the generation config, if that is not the model's own."""
        architecture, own = load_architecture(settings), None if settings.from_scratch else settings.path
        stop_tokens = load_stop_tokens(generation or own, architecture)
        return cls(settings, architecture, load_tokenizer(settings), seed, stop_tokens, NewTokens.read(settings))

    @property
    def vocab_size(self) -> int:
        """Returns that of the built model, which new tokens may have made larger than its architecture says."""
        return max(self.architecture.get_text_config().vocab_size, self.new_tokens.size if self.new_tokens else 0)

    @property
    def context(self) -> int | None:
        """Returns the most tokens that the model was made to read. A config may leave that to its rotary scaling."""
        text = self.architecture.get_text_config()
        if not (positions := position_limit(self.architecture) or getattr(text, "max_position_embeddings", None)):
            return None
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
            return positions
        return max(positions, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)))

    @property
    def is_packed(self) -> bool:
        return is_packed(self.settings, self.architecture)

    @property
    def can_pack(self) -> bool:
        """Tells whether `model.quantize` could be added."""
        return not (self.is_packed or self.settings.from_scratch or layer_settings(self.architecture))

    def build(self, dtype: torch.dtype, **options: Any) -> Any:
        options |= {"dtype": dtype, "seed": self.seed, "new_tokens": self.new_tokens}
        return load_model(self.settings, self.architecture, **options)

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.build(torch.float32, blank=True)

    @property
    def experts_by_task(self) -> dict[str, Any]:
        return (layer_settings(self.architecture) or {}).get("experts_by_task") or {}

    def check_task_names(self, names: Sequence[str]) -> None:
        sets = self.experts_by_task
        if sets and (name := next((name for name in names if name not in sets), None)):
            raise UserError(f"tasks.{name}: the model's experts_by_task has no experts for it. {suggest(name, sets)}")

    def tasks(self, config: Config, eval_only: bool = False) -> list[Task]:
        self.check_task_names(list(config.tasks))
        tasks = prepare_tasks(
            config.tasks,
            self.tokenizer,
            seq_len=config.train.seq_len,
            context=self.context,
            cache=config.cache,
            max_eval_examples=config.eval.max_examples,
            eval_only=eval_only,
            stop_tokens=self.stop_tokens,
        )
        vocab_size, positions = self.vocab_size, position_limit(self.architecture)
        for task in tasks:
            if (largest := max(task.train.max_token_id, task.eval.max_token_id)) >= vocab_size:
                raise UserError(
                    f"model.tokenizer: task {task.name!r} has the token {largest}, but the model's vocab_size is "
                    f"{vocab_size}. Use the model's own tokenizer, or raise vocab_size when starting from scratch."
                )
            if positions and max(task.train.lengths.max(initial=0), task.eval.lengths.max(initial=0)) > positions:
                raise UserError(f"train.seq_len: the model has only {positions} positions. Lower it to that.")
        return tasks
