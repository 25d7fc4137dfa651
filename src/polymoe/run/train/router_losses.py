"""Gives a training step the routers' auxiliary losses, their metrics, and the updates of their correction biases."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from polymoe.config import Config, TrainConfig
from polymoe.data import Batch
from polymoe.errors import UserError, suggest
from polymoe.models.language_model import LanguageModel
from polymoe.models.routers import CorrectionBiases, StockLoadBalancing, bias_holders, stated_balance_coefficient
from polymoe.models.upcycling import polymoe_layers
from polymoe.run.model_spec import ModelSpec
from polymoe.run.train.loss import Body, hidden_states


class RouterLosses:
    """Serves a model with `polymoe.MoE` layers, or one with the routers of a transformers family.

    The layers keep what lasts between steps in their buffers. For transformers' routers, which have no place for them,
    the experts' shares in the last step are kept here.
    """

    def __init__(self, model: LanguageModel, settings: TrainConfig) -> None:
        self._model = model
        self._given = settings.model_dump(include={"balance_coefficient", "correction_rate"}, exclude_none=True)
        if layers := polymoe_layers(model.module):
            options = next(iter(layers.values())).options  # a model's layers are all built alike
            coefficient, rate, stock_blocks = options.balance_coefficient, options.correction_rate, []
            self.correction_rate = self._given.get("correction_rate", rate) if options.correction_bias else 0.0
        else:
            coefficient = stated_balance_coefficient(model.module.config) * model.choices_per_token
            self.correction_rate, stock_blocks = settings.correction_rate or 0.0, model.blocks
        self.coefficient: float = self._given.get("balance_coefficient", coefficient)

        reduce, self._balances_stock = model.parallel.sum, bool(self.coefficient and stock_blocks)
        self._stock = StockLoadBalancing(stock_blocks if self.coefficient else [], model.score_functions, reduce)
        self._biases = CorrectionBiases(stock_blocks if self.correction_rate else [], self.correction_rate, reduce)
        self._shares_LE: Tensor | None = None

    @torch.no_grad()
    def start(self, batches: Sequence[Batch]) -> None:
        """Begins a step. With transformers' routers, one that has no shares to go by runs forward once more."""
        if self._balances_stock and self._shares_LE is None:
            self._model.module.eval()
            for batch in batches:
                self.forward(batch, 1)
            self._shares_LE, _ = self._stock.finish()
            self._biases.finish(update=False)

    def repeat(self) -> None:
        """Begins a second pass over the same microbatches. Transformers' routers count both, for the same shares."""
        if self._model.routers is not None:
            self._model.routers.finish(update=False)

    def forward(
        self, batch: Batch, num_tokens: int, weight_N: Tensor | None = None, body: Body = hidden_states
    ) -> tuple[Tensor, Tensor | float]:
        """Returns the hidden states, and the microbatch's part of the auxiliary loss of a step with this many tokens,
        in which each token counts by its weight."""
        if self._model.routers is not None:
            hidden_NH = body(self._model, batch)
            return hidden_NH, self._model.routers.loss_with(self._given, num_tokens, weight_N, batch.sources)
        is_real_N = batch.task_ids.flatten() >= 0
        with self._stock.record() as outputs, self._biases.record(is_real_N, batch.sources):
            hidden_NH = body(self._model, batch)
        if not outputs:
            return hidden_NH, 0.0
        loss = self._stock.loss(outputs, self._shares_LE, is_real_N, weight_N, batch.sources)
        return hidden_NH, loss * (self.coefficient / num_tokens)

    def finish(self, update: bool) -> dict[str, float]:
        """Ends a step after the optimizer, and returns its metrics. A skipped step updates nothing."""
        if self._model.routers is not None:
            return _means_over_layers(list(self._model.routers.finish_with(self._given, update).values()))
        metrics = {}
        if self._balances_stock:
            shares_LE, loss = self._stock.finish()
            self._shares_LE = shares_LE if update else None  # they may come from scores that were not finite
            metrics["train/balance_loss"] = loss.item()
        self._biases.finish(update)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"expert_shares": None if self._shares_LE is None else self._shares_LE.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        shares = state["expert_shares"]
        self._shares_LE = None if shares is None else torch.tensor(shares, device=self._model.device)


def _means_over_layers(layers: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The monitor already logs what is per task, and the imbalance."""
    keys = [key for key in layers[0] if "/" not in key and key not in ("tokens", "imbalance")]
    return {
        f"{'train' if key.endswith('_loss') else 'router'}/{key}": fmean(row[key] for row in layers) for key in keys
    }


def check_correction(settings: TrainConfig, spec: ModelSpec) -> None:
    if settings.correction_rate:
        model = spec.skeleton()
        layers = polymoe_layers(model).values()
        if not bias_holders(model) and not any(layer.options.correction_bias for layer in layers):
            fix = "Set correction_bias: true on its layers." if layers else "Remove the key."
            raise UserError(f"train.correction_rate: {type(model).__name__} has no correction bias. {fix}")


def check_task_sets(config: Config) -> None:
    """Experts that only an unknown task may use would never train."""
    section = config.model.upcycle or config.model.moe
    for name in (section and section.experts_by_task) or ():
        if name not in config.tasks:
            raise UserError(f"model: experts_by_task has {name!r}, which is no task. {suggest(name, config.tasks)}")
