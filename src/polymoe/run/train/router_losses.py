"""What a training step owes to the routers: auxiliary losses, correction biases and their metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from polymoe.config import Config, TrainConfig
from polymoe.data import Batch
from polymoe.errors import UserError, suggest
from polymoe.models.language_model import LanguageModel
from polymoe.models.routers import CorrectionBiases, bias_owners, stated_balance_coefficient, watch_routers
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.load_balancing import BalanceLoss
from polymoe.run.model_spec import ModelSpec
from polymoe.run.train.loss import hidden_states


def check_correction(settings: TrainConfig, spec: ModelSpec) -> None:
    if settings.correction_rate:
        model = spec.skeleton()
        if not bias_owners(model) and not any(
            layer.options.correction_bias for layer in polymoe_layers(model).values()
        ):
            fix = "Set correction_bias: true on its layers." if polymoe_layers(model) else "Remove the key."
            raise UserError(f"train.correction_rate: {type(model).__name__} has no correction bias. {fix}")


def check_task_sets(config: Config) -> None:
    """Experts that only an unknown task may use would never train."""
    section = config.model.upcycle or config.model.moe
    for name in (section and section.experts_by_task) or ():
        if name not in config.tasks:
            raise UserError(f"model: experts_by_task has {name!r}, which is no task. {suggest(name, config.tasks)}")


class RouterLosses(ABC):
    """By default, all that lasts between steps is in the model's buffers."""

    coefficient: float
    correction_rate: float

    def start(self, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Before a step's first microbatch."""

    def repeat(self) -> None:  # noqa: B027
        """Before a second pass over the same microbatches. Shares and signs are the same if both are counted."""

    @abstractmethod
    def forward(self, batch: Batch, num_tokens: int, weight_N: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        """The hidden states, and the microbatch's part of the auxiliary loss of a step with this many tokens, in
        which each token counts by its weight."""

    @abstractmethod
    def finish(self, update: bool) -> dict[str, float]:
        """After the optimizer. A skipped step updates nothing."""

    def state_dict(self) -> dict[str, Any]:
        return {"expert_shares": None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        assert state["expert_shares"] is None


class StockRouters(RouterLosses):
    """Those of a transformers family."""

    def __init__(self, model: LanguageModel, settings: TrainConfig) -> None:
        own = stated_balance_coefficient(model.module.config) * model.choices_per_token
        self.coefficient = own if settings.balance_coefficient is None else settings.balance_coefficient
        self._model, self._balanced = model, model.blocks if self.coefficient else []
        self.correction_rate = rate = settings.correction_rate or 0.0
        self._biases = CorrectionBiases(model.blocks if rate else [], rate, model.parallel.sum)
        self._balance = BalanceLoss(model.parallel.sum)

    @torch.no_grad()
    def start(self, batches: Sequence[Batch]) -> None:
        """The first step has none before it to take the experts' shares from, so it runs forward once more."""
        if self._balanced and self._balance.shares_LE is None:
            self._model.module.eval()
            for batch in batches:
                self.forward(batch, 1)
            self._balance.finish_step()
            self._biases.finish(update=False)

    def forward(self, batch: Batch, num_tokens: int, weight_N: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        is_real_N = batch.task_ids.flatten() >= 0
        with watch_routers(self._balanced) as layers, self._biases.counting(is_real_N):
            hidden_NH = hidden_states(self._model, batch)
        if not layers:
            return hidden_NH, 0.0
        return hidden_NH, self._balance.add(layers, is_real_N, weight_N) * (self.coefficient / num_tokens)

    def finish(self, update: bool) -> dict[str, float]:
        metrics = {"train/balance_loss": self._balance.finish_step().item()} if self._balanced else {}
        self._biases.finish(update)
        if not update:
            self._balance.shares_LE = None  # they may come from scores that were not finite
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"expert_shares": None if self._balance.shares_LE is None else self._balance.shares_LE.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        shares = state["expert_shares"]
        self._balance.shares_LE = None if shares is None else torch.tensor(shares, device=self._model.device)


class OwnRouters(RouterLosses):
    """Those of `polymoe.MoE`."""

    def __init__(self, model: LanguageModel, settings: TrainConfig) -> None:
        assert model.routers is not None
        self._model, self._routers = model, model.routers
        given = settings.model_dump(include={"balance_coefficient", "correction_rate"}, exclude_none=True)
        for layer in polymoe_layers(model.module).values():
            layer.options = options = replace(layer.options, **given)
            self.coefficient = options.balance_coefficient
            self.correction_rate = options.correction_rate if options.correction_bias else 0.0

    def repeat(self) -> None:
        self._routers.finish(update=False)

    def forward(self, batch: Batch, num_tokens: int, weight_N: Tensor | None = None) -> tuple[Tensor, Tensor | float]:
        return hidden_states(self._model, batch), self._routers.loss(num_tokens, weight_N)

    def finish(self, update: bool) -> dict[str, float]:
        """Means over layers. The monitor already logs what is per task, and the imbalance."""
        layers = list(self._routers.finish(update).values())
        keys = [key for key in layers[0] if "/" not in key and key not in ("tokens", "imbalance")]
        return {
            f"{'train' if key.endswith('_loss') else 'router'}/{key}": fmean(row[key] for row in layers) for key in keys
        }
