"""`polymoe.Routers` connects the MoE layers of a model to its training loop."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.context import AttachedRecording, checkpoint_contexts
from polymoe.nn.load_balancing import Reduction, update_correction_bias
from polymoe.nn.moe.labels import LayerLabels
from polymoe.nn.moe.layer import LayerCall, MoE, Recording
from polymoe.nn.moe.options import Options
from polymoe.nn.moe.statistics import RoutingSums, no_sums, statistics, sum_routing, weighted_loss


class Routers:
    """Hands labels to every `MoE` in a model, adds up their losses, updates their biases and reports on them.

        with routers.record(mask=mask):  # for each microbatch
            (task_loss(model, batch) + routers.loss()).backward()
        optimizer.step()
        statistics = routers.finish()

    It holds nothing between steps: what lasts is in the model's state dict.

    Args:
        reduce: returns a tensor's sum over all ranks, or sums it in place, as `torch.distributed.all_reduce` does.
    """

    def __init__(self, model: nn.Module, reduce: Reduction | None = None) -> None:
        self._model, self._reduce = model, reduce
        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
        if not self._layers:
            raise UserError(f"Routers: found no polymoe.MoE in {type(model).__name__}. Add the layers first.")
        self._calls: list[tuple[MoE, LayerCall]] = []
        self._sums: dict[MoE, Tensor] = {}
        self._has_recorded = False

    @contextmanager
    def record(
        self,
        task_ids: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        example_ids: Tensor | None = None,
        token_types: Tensor | None = None,
    ) -> Iterator[None]:
        """Gives every layer these labels, and notes its decisions. Nothing is noted in evaluation mode, in a
        recomputation, or if this is entered under `no_grad`."""
        counts = torch.is_grad_enabled()
        recording = Recording(LayerLabels(mask, task_ids, example_ids, token_types), self._calls if counts else None)
        self._has_recorded, earlier = True, len(self._calls)
        try:
            with AttachedRecording(self._experts(), recording):
                yield
        except BaseException:
            del self._calls[earlier:]  # such as after running out of memory: their graph must not outlive the attempt
            raise

    def loss(self, tokens: int | Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Returns the weighted auxiliary losses recorded since the last call, averaged over tokens and layers.

        Args:
            tokens: what to divide by instead of the recorded tokens. With the whole step's count, the microbatches'
                losses add up to the step's.
            weights: [batch] or [batch, sequence], such as a balancer's. They scale each token's gradient.
        """
        return self.loss_with({}, tokens, weights)

    def loss_with(self, changes: Mapping[str, Any], tokens: int | Tensor | None, weights: Tensor | None) -> Tensor:
        """This is `loss` as if the layers' options had these changes, for a run's `train` section. It is internal."""
        if not self._has_recorded:
            raise UserError("Routers.loss: found nothing recorded. Run the model inside `with routers.record():`.")
        total = torch.zeros((), device=self._device())
        if not torch.is_grad_enabled():
            return total
        options = {layer: replace(layer.options, **changes) for layer in self._layers.values()}
        for name, layer in self._layers.items():
            if options[layer].has_losses and any(not call.had_grad for called, call in self._calls if called is layer):
                raise UserError(
                    f"Routers.loss: {name or 'the layer'} ran without gradients, so its losses would train nothing. "
                    "Checkpoint with use_reentrant=False, and run passes under no_grad outside `record`."
                )
        for layer, all_sums in self._sum_calls(weights).items():
            count = sum(sums.tokens_P1.sum() for sums in all_sums) if tokens is None else tokens
            loss = sum(weighted_loss(options[layer], sums) for sums in all_sums) / torch.as_tensor(count).clamp(min=1)
            total = total + loss.to(total.device)
        return total / len(self._layers)

    def finish(self, update: bool = True) -> dict[str, dict[str, float]]:
        """Ends an optimizer step, on all ranks together, and returns each layer's statistics by its name.

        Args:
            update: whether to move the correction biases and adopt the step's shares. False suits a skipped step.
        """
        return self.finish_with({}, update)

    @torch.no_grad()
    def finish_with(self, changes: Mapping[str, Any], update: bool) -> dict[str, dict[str, float]]:
        """This is `finish` as if the layers' options had these changes. It is internal."""
        self._sum_calls()
        device, layers = self._device(), self._layers.values()
        # A layer that did not run here may have run on another rank.
        parts = [self._sums.pop(layer, no_sums(layer, device)).to(device).flatten() for layer in layers]
        totals = torch.cat(parts)
        if self._reduce is not None and (summed := self._reduce(totals)) is not None:
            totals = summed
        result = {}
        for (name, layer), packed in zip(self._layers.items(), totals.cpu().split([*map(len, parts)]), strict=True):
            sums = RoutingSums.unpack(packed, layer)
            result[name] = statistics(layer, sums)
            if update:
                _update(layer, replace(layer.options, **changes), sums.counts_PE)
        self._has_recorded = False
        return result

    def checkpoint_contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """This is a `context_fn` for `torch.utils.checkpoint`, for loops that call backward outside `record`."""
        return checkpoint_contexts(self._experts())

    def _sum_calls(self, weights: Tensor | None = None) -> dict[MoE, list[RoutingSums]]:
        """Adds the waiting calls to the step's sums, and lets go of them."""
        by_layer: dict[MoE, list[RoutingSums]] = {}
        for layer, call in self._calls:
            sums = sum_routing(layer, call, None if weights is None else _for_tokens(weights, len(call.is_real_N)))
            by_layer.setdefault(layer, []).append(sums)
            self._sums[layer] = self._sums.get(layer, 0) + sums.pack()
        self._calls.clear()
        return by_layer

    def _experts(self) -> list[nn.Module]:
        return [layer.experts for layer in self._layers.values()]

    def _device(self) -> torch.device:
        tensors = chain(self._model.parameters(), self._model.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _for_tokens(weights: Tensor, num_tokens: int) -> Tensor:
    repeats, rest = divmod(num_tokens, max(weights.numel(), 1))
    if rest or (num_tokens and not weights.numel()):
        raise UserError(
            f"Routers.loss: found {weights.numel()} weights for {num_tokens} tokens. Give one for each row."
        )
    return weights.flatten().repeat_interleave(repeats)


def _update(layer: MoE, options: Options, counts_PE: Tensor) -> None:
    layer.balance.remember(counts_PE)
    if options.correction_bias:
        even_E = layer.pools.even_load(counts_PE.sum(dim=1))
        bias_E = layer.router.get_buffer("correction_bias")
        update_correction_bias(bias_E, counts_PE.sum(dim=0), options.correction_rate, even_E)
