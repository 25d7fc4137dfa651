"""Makes a loaded model compute what a pruned one would, for a while and without a copy of its experts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polymoe.models.pruning.shapes import SHUT, Prunable, Shape
from polymoe.nn.block import find_blocks, stacked_weights
from polymoe.nn.replacing import replaced
from polymoe.nn.stacked_experts import experts_forward


class Selection(NamedTuple):
    """It is what one layer keeps, in rising order."""

    experts_E: Tensor
    units_EI: Tensor  # of those experts

    @property
    def shape(self) -> Shape:
        return Shape(*self.units_EI.shape)


@contextmanager
def as_pruned(module: Any, prunable: Prunable, selections: Sequence[Selection]) -> Iterator[None]:
    """The routers become those of the smaller class, so they choose and weigh as it will. Their choices are mapped back
    to the experts, which stay whole and have the other units shut by a bias."""
    fewer = prunable.skeleton_of(prunable.whole._replace(experts=selections[0].shape.experts))
    with ExitStack() as stack:

        def take_numbers(own: object, whole: object, smaller: object) -> None:
            for name, value in vars(smaller).items():
                if type(value) is int and value != vars(whole)[name]:
                    stack.enter_context(replaced(own, name, value))

        take_numbers(*(model.config.get_text_config() for model in (module, prunable.skeleton, fewer)))
        for block, selection in zip(find_blocks(module), selections, strict=True):
            assert block.layer is not None
            kept_E = selection.experts_E.to(module.device)
            for path, smaller in fewer.get_submodule(block.layer.name).named_modules(prefix=block.layer.name):
                if f"{path}.".startswith(f"{block.experts.name}."):
                    continue
                take_numbers(own := module.get_submodule(path), prunable.skeleton.get_submodule(path), smaller)
                for name, like in chain(smaller.named_parameters(recurse=False), smaller.named_buffers(recurse=False)):
                    for axis in differing_axes((tensor := getattr(own, name)).shape, like.shape):
                        stack.enter_context(replaced(own, name, tensor.detach().index_select(axis, kept_E)))
            stack.enter_context(replaced(experts := block.experts.module, "forward", partial(_mapped, experts, kept_E)))
            if selection.shape.width < prunable.whole.width:
                for name, value in _shutting_biases(experts, prunable, selection).items():
                    stack.enter_context(replaced(experts, name, value))
        yield


def differing_axes(old: Sequence[int], new: Sequence[int]) -> list[int]:
    return [axis for axis, (was, now) in enumerate(zip(old, new, strict=True)) if was != now]


def _mapped(experts: nn.Module, kept_E: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x_NH, expert_NK, weight_NK = (*args, *kwargs.values())
    return experts_forward(experts, x_NH, kept_E[expert_NK], weight_NK)


def _shutting_biases(experts: nn.Module, prunable: Prunable, selection: Selection) -> dict[str, object]:
    up, down = stacked_weights(experts)
    shift_EO = torch.zeros(up.matrix.shape[:2])
    shift_EO[:, prunable.gates(torch.arange(prunable.whole.width))] = SHUT
    shift_EO[selection.experts_E[:, None], prunable.gates(selection.units_EI)] = 0
    bias_EO = shift_EO.to(up.matrix.device) + (0 if up.bias is None else up.bias.detach())
    return {"has_bias": True, f"{up.attribute}_bias": bias_EO, f"{down.attribute}_bias": down.bias}
