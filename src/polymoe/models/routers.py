"""Gives transformers' routers the load-balancing loss, and keeps their correction biases updated."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.kernels.devices import wide_float
from polymoe.models.router_probe import ScoreFunction, on_choices, read_output
from polymoe.nn.block import Block
from polymoe.nn.load_balancing import (
    Reduction,
    by_occurrence,
    count_choices,
    load_balancing_loss,
    shares,
    update_correction_bias,
    weigh_gradient,
)

_BIAS = "e_score_correction_bias"
_FIX = "Set train.balance_coefficient to 0."

# Each router that ran, with what it returned.
RouterOutputs = list[tuple[nn.Module, Any]]


class StockLoadBalancing:
    """Applies the load-balancing loss to the routers of a transformers family, with the shares of the step before."""

    def __init__(
        self,
        blocks: Sequence[Block],
        score_functions: Mapping[nn.Module, ScoreFunction],
        reduce: Reduction = lambda local: local,
    ) -> None:
        for block in blocks:
            if block.router is None:
                raise UserError(f"{block.experts.name}: found no router for the load-balancing loss. {_FIX}")
        self._routers = [block.router.module for block in blocks if block.router is not None]
        self._score_functions, self._reduce = score_functions, reduce
        self._sums_2LE: Tensor | None = None  # this step's choices and probabilities

    @contextmanager
    def record(self) -> Iterator[RouterOutputs]:
        """The hooks compute nothing, since they are gone when a checkpointed layer is recomputed, and both runs of it
        must do the same operations."""
        outputs: RouterOutputs = []
        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(lambda router, _, out: outputs.append((router, out))))
            yield outputs

    def loss(
        self,
        outputs: RouterOutputs,
        shares_LE: Tensor | None,
        is_real_N: Tensor,
        weight_N: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        """Counts a microbatch, and returns its loss under these shares, summed over tokens and averaged over layers.

        The masks and weights are those of the data's tokens, which the routers computed at `sources`.
        """
        read = [self._read(router, output) for router, output in outputs]
        if len({probabilities_NE.shape for probabilities_NE, _ in read}) > 1:
            raise UserError(f"The load-balancing loss needs the same number of experts in every layer. {_FIX}")
        # All layers go together, since each operator costs the host of a GPU the same.
        probabilities_NLE = by_occurrence(torch.stack([probabilities_NE for probabilities_NE, _ in read], 1), sources)
        probabilities_NLE = weigh_gradient(probabilities_NLE, None if weight_N is None else weight_N[:, None, None])
        sums_LE = probabilities_NLE.masked_fill(~is_real_N[:, None, None], 0).sum(dim=0)
        counts_LE = _count_by_layer([expert_NK for _, expert_NK in read], sums_LE.shape[1], is_real_N, sources)
        sums_2LE = torch.stack([part.to(wide_float(part.device)) for part in (counts_LE, sums_LE.detach())])
        self._sums_2LE = sums_2LE if self._sums_2LE is None else self._sums_2LE + sums_2LE
        return sums_LE.new_zeros(()) if shares_LE is None else _loss(shares_LE, sums_LE)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Ends a step on all ranks together, and returns its shares [L, E] and its loss under them."""
        assert self._sums_2LE is not None
        (counts_LE, sums_LE), self._sums_2LE = self._reduce(self._sums_2LE), None
        shares_LE = shares(counts_LE).float()
        return shares_LE, _loss(shares_LE, (sums_LE / sums_LE.sum(dim=-1, keepdim=True)).float())

    def _read(self, router: nn.Module, output: Any) -> tuple[Tensor, Tensor]:
        name = type(router).__name__
        if (read := read_output(output)) is None:
            raise UserError(f"{name} does not return the scores that the load-balancing loss needs. {_FIX}")
        if router not in self._score_functions:
            raise UserError(
                f"The load-balancing loss needs the probabilities of {name}, but polymoe cannot tell how they follow "
                f"from the logits that it returns: it knows a softmax and a sigmoid. {_FIX}"
            )
        return self._score_functions[router](read[0].float()), read[1]


class CorrectionBiases:
    """Counts the choices in the blocks that have a correction bias, and moves it after a step."""

    def __init__(self, blocks: Sequence[Block], rate: float, reduce: Reduction = lambda local: local) -> None:
        self._rate, self._reduce = rate, reduce
        self._holders = {
            block.experts.module: holder
            for block in blocks
            if block.layer
            for holder in bias_holders(block.layer.module)
        }
        self._counts: dict[nn.Module, Tensor] = {}

    @contextmanager
    def record(self, is_real_N: Tensor, sources: Tensor | None = None) -> Iterator[None]:
        """It is to span only the forward pass, so that a recomputation is not counted."""
        with ExitStack() as hooks:
            for experts in self._holders:
                hooks.enter_context(on_choices(experts, partial(self._count, experts, is_real_N, sources)))
            yield

    def _count(self, experts: nn.Module, is_real_N: Tensor, sources: Tensor | None, expert_NK: Tensor) -> None:
        num_experts = getattr(self._holders[experts], _BIAS).numel()
        counts_E = count_choices(by_occurrence(expert_NK, sources), num_experts, _group_of_real(is_real_N))[0]
        self._counts[experts] = counts_E + self._counts.get(experts, 0)

    def finish(self, update: bool) -> None:
        for experts, counts_E in self._counts.items() if update else ():
            update_correction_bias(getattr(self._holders[experts], _BIAS), self._reduce(counts_E), self._rate)
        self._counts = {}


def stated_balance_coefficient(architecture: Any) -> float:
    """It weighs transformers' loss, which is K times polymoe's: its shares of the tokens add up to K, not to 1."""
    return float(getattr(architecture.get_text_config(), "router_aux_loss_coef", None) or 0)


def bias_holders(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(getattr(module, _BIAS, None), Tensor)]


def store_biases_as_buffers(model: nn.Module) -> None:
    """ERNIE's is a frozen parameter, which under LoRA would count as part of the unchanging base."""
    for holder in bias_holders(model):
        bias = getattr(holder, _BIAS)
        delattr(holder, _BIAS)
        holder.register_buffer(_BIAS, bias.detach().float())


def _count_by_layer(choices: Sequence[Tensor], num_experts: int, is_real_N: Tensor, sources: Tensor | None) -> Tensor:
    """Returns [layers, experts], from each layer's [N, K]."""
    most = max(expert_NK.shape[1] for expert_NK in choices)
    padded = [own if own.shape[1] == most else F.pad(own, (0, most - own.shape[1]), value=-1) for own in choices]
    layer_NL = torch.where(is_real_N[:, None], torch.arange(len(choices), device=is_real_N.device), -1)
    expert_NLK = by_occurrence(torch.stack(padded, dim=1), sources)
    return count_choices(expert_NLK.flatten(0, 1), num_experts, layer_NL.flatten(), len(choices))


def _group_of_real(is_real_N: Tensor) -> Tensor:
    """Real tokens are in group 0, and padding in -1."""
    return is_real_N.long() - 1


def _loss(shares_LE: Tensor, probabilities_LE: Tensor) -> Tensor:
    return load_balancing_loss(shares_LE, probabilities_LE, shares_LE.shape[1]).mean()
