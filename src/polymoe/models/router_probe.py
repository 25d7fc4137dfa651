"""Finds out how a transformers model routes, by watching it run on a short text.

A router returns its logits, but no attribute says whether it scores them with a softmax or with a sigmoid. Its weights
do not tell either: at one choice a token they may all be 1, and with equal logits the two functions agree. So the probe
notes which of them the router applies to those logits.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from polymoe.nn.block import Block

# From a router's logits [N, E] to probabilities that add up to 1 for each token.
ScoreFunction = Callable[[Tensor], Tensor]


def _softmax(logits_NE: Tensor) -> Tensor:
    return logits_NE.softmax(dim=-1)


def _normalised_sigmoid(logits_NE: Tensor) -> Tensor:
    return F.logsigmoid(logits_NE).softmax(dim=-1)


def _unchanged(probabilities_NE: Tensor) -> Tensor:
    return probabilities_NE


_SPELLINGS: dict[object, ScoreFunction] = {
    **dict.fromkeys((torch.softmax, Tensor.softmax, F.softmax, torch.special.softmax), _softmax),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid, torch.special.expit), _normalised_sigmoid),
}


class RouterProbe(NamedTuple):
    choices_per_token: int  # families have many names for this setting
    score_functions: dict[nn.Module, ScoreFunction]  # of the routers whose function was recognised


@torch.no_grad()
def probe_routers(blocks: Sequence[Block], run: Callable[[], object]) -> RouterProbe:
    """`run` makes a forward pass. A router that is not recognised is left out, since only a loss would need it."""
    widths, found, scoring, in_router = [0], {}, _ScoringCalls(), ExitStack()

    def enter(*_: object) -> None:
        scoring.calls.clear()
        in_router.enter_context(scoring)

    def leave(router: nn.Module, _inputs: object, output: Any) -> None:
        in_router.close()
        if (function := _recognise(router, output, scoring.calls)) is not None:
            found[router] = function

    with ExitStack() as hooks, in_router:
        for block in blocks:
            hooks.enter_context(on_choices(block.experts.module, lambda expert_NK: widths.append(expert_NK.shape[-1])))
            if block.router is not None:
                hooks.enter_context(block.router.module.register_forward_pre_hook(enter))
                hooks.enter_context(block.router.module.register_forward_hook(leave))
        run()
    return RouterProbe(max(widths), found)


def on_choices(experts: nn.Module, note: Callable[[Tensor], None]) -> RemovableHandle:
    """Shows `note` the expert ids [N, K] of each call of the module."""
    return experts.register_forward_pre_hook(
        lambda _, args, kwargs: note([*args, *kwargs.values()][1]), with_kwargs=True
    )


def read_output(output: Any) -> tuple[Tensor, Tensor] | None:
    """Returns a router's logits [N, E] and expert ids [N, K], if it gave both. Logits come first, or last after ids."""
    parts = [part for part in output if isinstance(part, Tensor)] if isinstance(output, tuple) else []
    ids = [part for part in parts if not part.is_floating_point()]
    if not ids or len(parts) < 3:
        return None
    scores = parts[-1] if parts[0] is ids[0] else parts[0]
    if min(scores.ndim, ids[0].ndim) < 2 or scores.shape[:-1].numel() != ids[0].shape[:-1].numel():
        return None
    return scores.flatten(0, -2), ids[0].flatten(0, -2)


class _ScoringCall(NamedTuple):
    function: ScoreFunction
    argument: Tensor
    result: Tensor


class _ScoringCalls(TorchFunctionMode):
    """Notes each softmax and each sigmoid that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_ScoringCall] = []

    def __torch_function__(
        self, func: Any, types: Collection[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SPELLINGS:
            self.calls.append(_ScoringCall(_SPELLINGS[func], args[0] if args else (kwargs or {})["input"], result))
        return result


def _recognise(router: nn.Module, output: Any, calls: Sequence[_ScoringCall]) -> ScoreFunction | None:
    if (read := read_output(output)) is None:
        return None
    scores_NE, expert_NK = read
    if hasattr(router, "score_fn"):  # DeepSeek-V4's config may name any activation
        return partial(_normalised, router.score_fn)
    if any(call.function is _softmax and call.result.data_ptr() == scores_NE.data_ptr() for call in calls):
        return _unchanged  # Gemma 4's router returns its probabilities
    chosen_NK = scores_NE.gather(1, expert_NK.long().clamp(0, scores_NE.shape[1] - 1))
    functions = {call.function for call in calls if _has_a_logit_of_each_token(call.argument, chosen_NK)}
    return functions.pop() if len(functions) == 1 else None


def _normalised(function: Any, logits_NE: Tensor) -> Tensor:
    return F.normalize(function(logits_NE), p=1, dim=-1)


def _has_a_logit_of_each_token(argument: Tensor, chosen_NK: Tensor) -> bool:
    """Some routers score only the logits that they chose, or mask the others. Weights still to be loaded may be NaN."""
    if argument.numel() % len(chosen_NK):
        return False
    argument_NX1, chosen_N1K = argument.reshape(len(chosen_NK), -1, 1).float(), chosen_NK[:, None].float()
    is_equal_NXK = (argument_NX1 == chosen_N1K) | (argument_NX1.isnan() & chosen_N1K.isnan())
    return bool(is_equal_NXK.flatten(1).any(dim=1).all())
