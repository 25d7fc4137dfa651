"""Keeps the correction biases of transformers' routers updated, as in DeepSeek-V3 and ERNIE 4.5."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.nn.balance_loss import Reduction
from polymoe.nn.block import Block
from polymoe.nn.moe.correction import update_correction_bias

_BIAS = "e_score_correction_bias"


def bias_owners(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(getattr(module, _BIAS, None), Tensor)]


def store_biases_as_buffers(model: nn.Module) -> None:
    """ERNIE's is a frozen parameter, which under LoRA would count as part of the unchanging base."""
    for owner in bias_owners(model):
        bias = getattr(owner, _BIAS)
        delattr(owner, _BIAS)
        owner.register_buffer(_BIAS, bias.detach().float())


class CorrectionBiases:
    def __init__(self, blocks: Sequence[Block], rate: float, reduce: Reduction = lambda local: local) -> None:
        self._rate, self._reduce = rate, reduce
        self._owners = {
            block.experts.module: owner for block in blocks if block.layer for owner in bias_owners(block.layer.module)
        }
        self._counts: dict[nn.Module, Tensor] = {}

    @contextmanager
    def counting(self, is_real_N: Tensor) -> Iterator[None]:
        """For a forward pass only, so that a recomputation is not counted."""
        with ExitStack() as hooks:
            for experts in self._owners:
                hooks.enter_context(
                    experts.register_forward_pre_hook(partial(self._count, is_real_N), with_kwargs=True)
                )
            yield

    def _count(self, is_real_N: Tensor, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        expert_NK, bias = [*args, *kwargs.values()][1], getattr(self._owners[experts], _BIAS)
        counts_E = self._counts.setdefault(experts, torch.zeros(bias.numel(), dtype=torch.long, device=bias.device))
        counts_E.index_add_(0, expert_NK.flatten(), is_real_N[:, None].expand_as(expert_NK).flatten().long())

    def finish(self, update: bool) -> None:
        for experts, counts_E in self._counts.items() if update else ():
            update_correction_bias(getattr(self._owners[experts], _BIAS), self._reduce(counts_E), self._rate)
        self._counts = {}
