"""From a config to a model on its device, and to the data for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polymoe.config import Config, ModelConfig, TrainConfig
from polymoe.data import Task, prepare_tasks
from polymoe.errors import UserError, suggest
from polymoe.models.architecture import load_architecture, load_tokenizer
from polymoe.models.language_model import LanguageModel
from polymoe.models.loading import load_model
from polymoe.models.own_layers import layer_settings


@dataclass(frozen=True)
class Placement:
    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, settings: TrainConfig) -> "Placement":
        name = settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        try:
            probe = torch.zeros(1, device=name)
            device, _ = probe.device, probe.item()
        except (RuntimeError, AssertionError, ImportError):
            raise UserError(f"train.device: {name!r} is not available here. Use 'auto', 'cpu' or 'cuda:N'.") from None
        native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return cls(device, settings.precision == "bf16" or (settings.precision == "auto" and native))

    def base_dtype(self, model: ModelConfig) -> torch.dtype:
        """Weights that train stay in fp32 under autocast, since small updates vanish in bf16."""
        return torch.bfloat16 if self.bf16 and model.lora is not None else torch.float32

    def place(self, module: Any, tasks: Sequence[str] = ()) -> LanguageModel:
        return LanguageModel(module.to(self.device), autocast=self.bf16, tasks=tasks)

    def __str__(self) -> str:
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}"


@dataclass(frozen=True)
class Blueprint:
    """A model before its weights are loaded."""

    settings: ModelConfig
    architecture: Any
    tokenizer: Any
    seed: int

    @classmethod
    def read(cls, settings: ModelConfig, seed: int) -> "Blueprint":
        return cls(settings, load_architecture(settings), load_tokenizer(settings), seed)

    def build(self, dtype: torch.dtype, blank: bool = False) -> Any:
        return load_model(self.settings, self.architecture, dtype=dtype, seed=self.seed, blank=blank)

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.build(torch.float32, blank=True)

    def tasks(self, config: Config, eval_only: bool = False) -> list[Task]:
        sets = (layer_settings(self.architecture) or {}).get("experts_by_task")
        if sets and (name := next((name for name in config.tasks if name not in sets), None)):
            raise UserError(f"tasks.{name}: the model's experts_by_task has no experts for it. {suggest(name, sets)}")
        tasks = prepare_tasks(
            config.tasks,
            self.tokenizer,
            seq_len=config.train.seq_len,
            cache=config.cache,
            max_eval_examples=config.eval.max_examples,
            eval_only=eval_only,
        )
        text_model = self.architecture.get_text_config()
        vocab_size, positions = text_model.vocab_size, getattr(text_model, "n_positions", None)
        for task in tasks:
            if (largest := max(task.train.max_token_id, task.eval.max_token_id)) >= vocab_size:
                raise UserError(
                    f"model.tokenizer: task {task.name!r} has the token {largest}, but the model's vocab_size is "
                    f"{vocab_size}. Use the model's own tokenizer, or raise vocab_size when starting from scratch."
                )
            if positions and max(task.train.lengths.max(initial=0), task.eval.lengths.max(initial=0)) > positions:
                raise UserError(f"train.seq_len: the model has only {positions} positions. Lower it to that.")
        return tasks
