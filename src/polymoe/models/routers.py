"""Reads the decisions of transformers' routers as they run, and keeps their correction biases updated."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.block import Block
from polymoe.nn.load_balancing import LayerRouting, Reduction, update_correction_bias

_FIX = "Set train.balance_coefficient to 0."


def stated_balance_coefficient(architecture: Any) -> float:
    """It weighs transformers' loss, which is K times polymoe's: its shares of the tokens add up to K, not to 1."""
    return float(getattr(architecture.get_text_config(), "router_aux_loss_coef", None) or 0)


@contextmanager
def watch_routers(blocks: Sequence[Block]) -> Iterator[list[LayerRouting]]:
    """The list is filled when the `with` block ends. The hooks compute nothing themselves, since they are gone
    when a checkpointed layer is recomputed, and both runs of it must do the same operations."""
    outputs: list[tuple[nn.Module, Any]] = []
    layers: list[LayerRouting] = []
    with ExitStack() as hooks:
        for block in blocks:
            if block.router is None:
                raise UserError(f"{block.experts.name}: found no router for the balance loss. {_FIX}")
            hook = block.router.module.register_forward_hook(lambda router, _, out: outputs.append((router, out)))
            hooks.callback(hook.remove)
        yield layers
    layers += [_read(router, output) for router, output in outputs]
    if len({layer.probabilities_NE.shape for layer in layers}) > 1:
        raise UserError(f"The balance loss needs the same number of experts in every layer. {_FIX}")


def _read(router: nn.Module, output: Any) -> LayerRouting:
    """Routers return their scores, the chosen experts and their weights. Scores come first, or last after the ids."""
    chosen = [part for part in output if not part.is_floating_point()] if isinstance(output, tuple) else []
    if not chosen or len(output) < 3:
        raise UserError(f"{type(router).__name__} does not return the scores that the balance loss needs. {_FIX}")
    scores = output[-1] if output[0] is chosen[0] else output[0]
    return LayerRouting(_probabilities(router, scores.flatten(0, -2).float()), chosen[0].flatten(0, -2))


def _probabilities(router: Any, scores_NE: Tensor) -> Tensor:
    if hasattr(router, "score_fn"):
        return torch.nn.functional.normalize(router.score_fn(scores_NE), p=1, dim=-1)
    # Otherwise no attribute says which function a router applies to its logits, but its code names it.
    calls = type(router).forward.__code__.co_names
    if "sigmoid" in calls and "softmax" not in calls:
        return torch.nn.functional.logsigmoid(scores_NE).softmax(dim=-1)  # sigmoids, normalised per token
    # Some routers, such as Gemma 4's, return probabilities, which must not get a second softmax.
    normalised = (scores_NE >= 0).all() & ((scores_NE.sum(dim=-1) - 1).abs() < 0.02).all()
    return torch.where(normalised, scores_NE, scores_NE.softmax(dim=-1))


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
