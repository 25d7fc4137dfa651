"""`polymoe.Routers` connects the MoE layers of a model to its training loop.

It turns a layer's calls into sums that add up over microbatches and ranks, and these into its loss and statistics.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels.devices import wide_float
from polymoe.nn.context import AttachedRecording, checkpoint_contexts
from polymoe.nn.load_balancing import (
    Reduction,
    by_occurrence,
    count_choices,
    load_balancing_loss,
    shares,
    update_correction_bias,
    weigh_gradient,
)
from polymoe.nn.moe.gating import TINY, Router, RouterOutput, full_precision
from polymoe.nn.moe.labels import LayerLabels
from polymoe.nn.moe.layer import LayerCall, MoE, Recording
from polymoe.nn.moe.options import Options


class _RoutingSums(NamedTuple):
    """Each sum is over the real tokens of a pool."""

    counts_PE: Tensor  # choices, before any are dropped
    probabilities_PE: Tensor
    kept_PK: Tensor
    tokens_P1: Tensor
    dropped_P1: Tensor  # tokens that lost all their choices
    entropy_P1: Tensor
    balance_P1: Tensor
    z_P1: Tensor
    orthogonality_P1: Tensor

    def pack(self) -> Tensor:
        return torch.cat(self, dim=1).detach().to(wide_float(self.counts_PE.device))

    @staticmethod
    def unpack(packed: Tensor, layer: MoE) -> "_RoutingSums":
        return _RoutingSums(*packed.view(len(layer.pools), -1).split(_widths(layer), dim=1))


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

    def loss_with(
        self,
        changes: Mapping[str, Any],
        tokens: int | Tensor | None,
        weights: Tensor | None,
        sources: Tensor | None = None,
    ) -> Tensor:
        """This is `loss` as if the layers' options had these changes, for a run's `train` section, and as if they had
        computed a token for each of `sources`. It is internal."""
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
        for layer, all_sums in self._sum_calls(weights, sources).items():
            count = sum(sums.tokens_P1.sum() for sums in all_sums) if tokens is None else tokens
            loss = sum(_weighted_loss(options[layer], sums) for sums in all_sums) / torch.as_tensor(count).clamp(min=1)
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
        parts = [self._sums.pop(layer, _no_sums(layer, device)).to(device).flatten() for layer in layers]
        totals = torch.cat(parts)
        if self._reduce is not None and (summed := self._reduce(totals)) is not None:
            totals = summed
        result = {}
        for (name, layer), packed in zip(self._layers.items(), totals.cpu().split([*map(len, parts)]), strict=True):
            sums = _RoutingSums.unpack(packed, layer)
            result[name] = _statistics(layer, sums)
            if update:
                _update(layer, replace(layer.options, **changes), sums.counts_PE)
        self._has_recorded = False
        return result

    def checkpoint_contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """This is a `context_fn` for `torch.utils.checkpoint`, for loops that call backward outside `record`."""
        return checkpoint_contexts(self._experts())

    def _sum_calls(self, weights: Tensor | None = None, sources: Tensor | None = None) -> dict[MoE, list[_RoutingSums]]:
        """Adds the waiting calls to the step's sums, and lets go of them."""
        by_layer: dict[MoE, list[_RoutingSums]] = {}
        for layer, computed in self._calls:
            call = computed if sources is None else _by_occurrence(computed, sources)
            sums = _sum_routing(layer, call, None if weights is None else _for_tokens(weights, len(call.is_real_N)))
            by_layer.setdefault(layer, []).append(sums)
            self._sums[layer] = self._sums.get(layer, 0) + sums.pack()
        self._calls.clear()
        return by_layer

    def _experts(self) -> list[nn.Module]:
        return [layer.experts for layer in self._layers.values()]

    def _device(self) -> torch.device:
        tensors = chain(self._model.parameters(), self._model.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _by_occurrence(call: LayerCall, source_M: Tensor) -> LayerCall:
    return call._replace(
        routed=RouterOutput(*(by_occurrence(part, source_M) for part in call.routed)),
        kept_NK=call.kept_NK[source_M],
        is_real_N=call.is_real_N[source_M],
        pool_N=None if call.pool_N is None else call.pool_N[source_M],
        example_N=None if call.example_N is None else call.example_N[source_M],
    )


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


def _widths(layer: MoE) -> list[int]:
    wide = [layer.options.num_experts, layer.options.num_experts, layer.options.top_k]
    return wide + [1] * (len(_RoutingSums._fields) - len(wide))


def _no_sums(layer: MoE, device: torch.device) -> Tensor:
    """Returns the packed sums of a layer that has not run."""
    return torch.zeros(len(layer.pools), sum(_widths(layer)), dtype=wide_float(device), device=device)


def _sum_routing(layer: MoE, call: LayerCall, weight_N: Tensor | None = None) -> _RoutingSums:
    """The sums of the losses are differentiable."""
    logits_NE, _, expert_NK, scores_NE = call.routed
    with full_precision(scores_NE.device):
        holds_PN = layer.pools.holds_PN(call.pool_N, call.is_real_N).to(scores_NE.dtype)
        expert_NK, tokens_P1 = expert_NK.masked_fill(~call.is_real_N[:, None], -1), holds_PN.sum(dim=1, keepdim=True)
        counts_PE = count_choices(expert_NK, scores_NE.shape[1], call.pool_N, len(layer.pools)).to(scores_NE.dtype)

        def total(value_N: Tensor) -> Tensor:
            return (holds_PN * value_N).sum(dim=1, keepdim=True)

        probabilities_NE = scores_NE
        if not _sums_to_one(layer):
            probabilities_NE = scores_NE / (scores_NE.sum(dim=1, keepdim=True) + TINY)
        fixed_NE, is_kept_NK = probabilities_NE.detach(), call.kept_NK >= 0
        balance_N = layer.balance(probabilities_NE, expert_NK, counts_PE, call.pool_N, call.example_N)
        return _RoutingSums(
            counts_PE=counts_PE,
            probabilities_PE=holds_PN @ fixed_NE,
            kept_PK=holds_PN @ is_kept_NK.to(holds_PN.dtype),
            tokens_P1=tokens_P1,
            dropped_P1=total(~is_kept_NK.any(dim=1)),
            entropy_P1=total(-(fixed_NE * fixed_NE.clamp(min=TINY).log()).sum(dim=1)),
            balance_P1=total(weigh_gradient(balance_N, weight_N)),
            z_P1=total(weigh_gradient(logits_NE.logsumexp(dim=1).square(), weight_N)),
            # Counted once for each token, so that it too adds up to one whole over a step.
            orthogonality_P1=tokens_P1 * (0 if call.orthogonality is None else call.orthogonality),
        )


def _sums_to_one(layer: MoE) -> bool:
    return type(layer.router) is Router and layer.options.scores == "softmax" and not layer.options.one_per_group


def _weighted_loss(options: Options, sums: _RoutingSums) -> Tensor:
    """The result is summed over tokens. A loss that is off stays out of the graph."""
    terms = (
        (options.balance_coefficient, sums.balance_P1),
        (options.z_coefficient, sums.z_P1),
        (options.orthogonality_coefficient, sums.orthogonality_P1),
    )
    return sum((weight * term.sum() for weight, term in terms if weight), start=sums.tokens_P1.new_zeros(()))


def _statistics(layer: MoE, sums: _RoutingSums) -> dict[str, float]:
    """Describes all tokens, and then each pool under its suffix. The sums must be on the CPU."""
    if layer.options.balance_scope == "step":
        # The gradient had to use the shares of the step before. What is logged uses this step's.
        size_P1 = layer.pools.is_open_PE(torch.device("cpu")).sum(dim=1, keepdim=True)
        sums = sums._replace(balance_P1=load_balancing_loss(shares(sums.counts_PE), sums.probabilities_PE, size_P1))
    result = _describe(layer, sums)
    if layer.pools.restricts:
        for name, is_pool_P in zip(layer.pools.names, torch.eye(len(layer.pools), device="cpu"), strict=True):
            of_pool = _RoutingSums(*(torch.where(is_pool_P[:, None] > 0, part, 0) for part in sums))
            result |= {f"{key}/{name}": value for key, value in _describe(layer, of_pool).items()}
    if layer.orthogonality is not None and result["tokens"]:
        result["orthogonality_loss"] = sums.orthogonality_P1.sum().item() / result["tokens"]
    return result


def _describe(layer: MoE, sums: _RoutingSums) -> dict[str, float]:
    tokens = sums.tokens_P1.sum().item()
    if not tokens:
        return {"tokens": 0.0}
    totals = {
        "balance_loss": sums.balance_P1,
        "z_loss": sums.z_P1,
        "entropy": sums.entropy_P1,
        "experts_per_token": sums.kept_PK,
        "dropped": sums.dropped_P1,
    }
    totals |= {f"kept_{choice + 1}": kept_P for choice, kept_P in enumerate(sums.kept_PK.T)}
    load_E = sums.counts_PE.sum(dim=0) / layer.pools.even_load(sums.counts_PE.sum(dim=1))
    means = {key: total.sum().item() / tokens for key, total in totals.items()}
    return {"tokens": tokens, **means, "imbalance": load_E.nan_to_num(0).max().item()}
